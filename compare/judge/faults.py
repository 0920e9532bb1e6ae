"""What disqualifies a run, whatever its curve looks like: a NaN, or an early end."""

import math

import numpy as np

from fusezoo.compare.curve import Curve, Steps
from fusezoo.compare.readers import columns
from fusezoo.compare.readers.runs import Run

# No loss falls from this to exactly 0 in one point, and stays there, by learning.
_FAR_FROM_ZERO = 0.05


def faults_of(run: Run) -> list[str]:
    cause = truncation(run)
    return [*non_finite(run), *([f"{run.name} is truncated: {cause}"] if cause else [])]


def non_finite(run: Run) -> list[str]:
    """In any loss, compared or not, and in the gradients."""
    faults = []
    for name, curve in sorted(run.curves.items()):
        bad = curve.where(~np.isfinite(curve.values))
        if bad and (name in run.losses or columns.is_loss(name)):
            faults.append(f"{run.name}: {name} is {_spell(bad)} at step {bad.first_step}")
        elif bad and columns.is_gradient_norm(name) and (since := _never_recovers(run, curve)):
            faults.append(f"{run.name}: {name} is {_spell(since)} from step {since.first_step} on")
    for step, gradients in run.evidence.gradients.items() if run.evidence else ():
        if wrong := [name for name, summary in gradients.items() if summary is None]:
            return [*faults, f"{run.name}: the gradient of {wrong[0]} is not finite at step {step}"]
    return faults


def _spell(bad: Curve) -> str:
    return "NaN" if math.isnan(bad.values[0]) else "infinite"


def _never_recovers(run: Run, norms: Curve) -> Curve | None:
    """The Trainer hides a NaN loss, but not its gradient. A loss scaler's overflows are brief."""
    tail = norms.where(norms.steps > norms.steps[np.isfinite(norms.values)].max(initial=-1))
    may_overflow = run.precision in ("16", None) and len(tail) < 2 and run.loss.last_value != 0
    return None if may_overflow else tail


def truncation(run: Run) -> str | None:
    status = run.summary.get("status", "completed")
    planned = run.figure("max_steps") or run.figure("steps")
    if planned and run.last_step + run.loss.interval <= planned:
        return f"it ends at step {run.last_step} of {planned:.0f}"
    if status != "completed":
        return f"its status is {status}"
    if planned and run.metric == "train_loss" and run.loss.interval == 1:
        lost = np.flatnonzero(np.diff(run.loss.steps) > 1)
        if lost.size:
            return f"it has no {run.metric} for step {run.loss.steps[lost[0]] + 1}"
    asked = run.config.get("trainer.max_steps", "")
    # A logger may count from 0 and skip steps, and the evidence does neither.
    done = run.evidence.batches if run.evidence and not planned and asked.isdecimal() else None
    if done and done.last_step + done.interval <= int(asked):
        return f"it ends at step {done.last_step} of {asked}"
    return None


def unequal_lengths(a: Run, b: Run) -> list[str]:
    """Runs that log at different intervals may end on different steps and still be whole."""
    shorter, longer = sorted([a, b], key=lambda run: run.last_step)
    interval = np.diff(shorter.loss.steps[-2:]).max(initial=shorter.loss.interval)
    if longer.last_step < shorter.last_step + interval or truncation(shorter):
        return []
    return [
        f"{shorter.name} is truncated: it ends at step {shorter.last_step}, "
        f"and {longer.name} at {longer.last_step}"
    ]


def empty_cells(run: Run, name: str) -> Steps:
    """The steps that have a row and are due a value, but have none: pandas writes a NaN so."""
    curve = run.losses[name]
    rows = run.rows[~np.isin(run.rows, curve.steps)]
    before = curve.steps[np.maximum(np.searchsorted(curve.steps, rows) - 1, 0)]
    # Validation may begin late.
    start = max(0, curve.first_step - (curve.interval + 1) * (columns.split_of(name) == "train"))
    return np.unique(rows[(rows > start) & ((rows - before) % curve.interval == 0)])


def blank_losses(run: Run, other: Run) -> list[str]:
    """Our own files always have a `val_loss` column, and spell a NaN out."""
    valued = {columns.meaning(name) for name in other.losses}
    valued -= {columns.meaning(name) for name in run.losses}
    return [
        f"{name} of {run.name} is empty throughout, as a NaN may be written"
        for name in run.blank
        if columns.meaning(name) in valued and not (run.evidence and name == "val_loss")
    ]


def hidden_nan(run: Run) -> str | None:
    """How a NaN looks after a logger has replaced it."""
    loss = run.loss
    above = np.flatnonzero(loss.values)
    if not above.size and len(loss) > 1 and columns.is_loss(run.metric):
        return (
            f"{run.metric} of {run.name} is always exactly 0, which is how the Trainer logs a NaN"
        )
    if above.size and above[-1] + 1 < len(loss) and loss.values[above[-1]] > _FAR_FROM_ZERO:
        return (
            f"{run.metric} of {run.name} drops to exactly 0 at step {loss.steps[above[-1] + 1]} "
            "and stays there, which is how the Trainer logs a NaN"
        )
    late = empty_cells(run, run.metric)
    late = late[late > loss.last_step]
    for name, curve in run.curves.items():
        if columns.split_of(name) != "train":
            late = late[~np.isin(late, curve.steps)]
    # One such row may be a final test's.
    if late.size > 1:
        return (
            f"{run.metric} of {run.name} is empty from step {late[0]} on, as a NaN may be written"
        )
    return None
