"""What disqualifies a run, whatever its curve looks like: a NaN, or an early end."""

import math

from fusezoo.compare.readers.runs import Run


def faults_of(run: Run) -> list[str]:
    faults = []
    for metric, curve in [(run.metric, run.loss), ("val_loss", run.val_loss)]:
        step = next((step for step, value in curve.items() if not math.isfinite(value)), None)
        if step is not None:
            value = "NaN" if math.isnan(curve[step]) else "infinite"
            faults.append(f"{run.name}: {metric} is {value} at step {step}")
    if cause := _truncation(run):
        faults.append(f"{run.name} is truncated: {cause}")
    return faults


def _truncation(run: Run) -> str | None:
    status = run.summary.get("status", "completed")
    planned = run.figure("max_steps") or run.figure("steps")
    if planned is None and run.config.get("trainer.max_steps", "").isdecimal() and run.evidence:
        planned = int(run.config["trainer.max_steps"])
    if planned and run.last_step < planned:
        return f"it ends at step {run.last_step} of {planned:.0f}"
    if status != "completed":
        return f"its status is {status}"
    if planned and run.metric == "train_loss" and len(run.loss) < planned:
        missing = next(step for step in range(1, run.last_step + 1) if step not in run.loss)
        return f"it has no {run.metric} for step {missing}"
    return None


def unequal_lengths(a: Run, b: Run) -> list[str]:
    """Runs that log at different intervals may end on different steps and still be whole."""
    shorter, longer = sorted([a, b], key=lambda run: run.last_step)
    steps = list(shorter.loss)
    interval = steps[-1] - steps[-2] if len(steps) > 1 else 1
    if longer.last_step < shorter.last_step + interval or _truncation(shorter):
        return []
    return [
        f"{shorter.name} is truncated: it ends at step {shorter.last_step}, "
        f"and {longer.name} at {longer.last_step}"
    ]
