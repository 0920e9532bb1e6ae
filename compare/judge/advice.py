"""The likely cause of an undecidable comparison, and what to run next."""

import math
import re
import shlex

from fusezoo.compare.judge.comparison import Comparison
from fusezoo.compare.judge.gaps import Gaps
from fusezoo.compare.judge.noise import NOISE, loss_scale
from fusezoo.compare.judge.settings import swept_keys
from fusezoo.compare.readers import columns
from fusezoo.compare.readers.runs import Run

_KEEP_MASKS = (
    "fused dropout draws other masks than stock's. To keep stock's masks, call "
    "register_swap_rule(torch.nn.Dropout, None) before swap, or set dropout to 0"
)
_RECORD = "fusezoo.compare's Recorder or TrainerRecorder"
_SEEDS = "STOCK_SEEDS_FOLDER"


def advise(result: Comparison, command: str) -> None:
    """`command` is the one that was run."""
    if result.verdict == "undecidable":
        cause, result.next_command = _explain(result, command)
        result.likely_cause = cause
        result.findings += [f"likely cause: {cause}", f"next: {result.next_command}"]
    elif result.diverging and not _is_recorded(result):
        if _could_be_a_resume(result.diverging):
            result.findings.append(
                "no other point differs: if a Trainer was resumed between two logging steps, "
                f"its next mean covers fewer steps. Use {_RECORD}"
            )
        elif _dropouts(result):
            result.findings.append(f"note that {_dropouts(result)}, and {_KEEP_MASKS}")
        elif _could_be_bfloat16(result, result.diverging.largest):
            result.findings.append("float32 is assumed; for 16-bit runs, give --precision")


def _explain(result: Comparison, command: str) -> tuple[str, str]:
    baseline, run = result.baseline, result.run
    again = f"train again, then: {command}"
    if result.doubt == "hidden NaN":
        return (
            "training went to NaN, and the logger hid it",
            f"with {_RECORD}, or the Trainer's logging_nan_inf_filter=False, {again}",
        )
    if result.doubt == "columns":
        names = " against ".join(", ".join(r.losses) for r in (baseline, run))
        return f"the losses have different names ({names})", f"rename a column, then: {command}"
    often = f"with logging_steps=1 (Trainer) or log_every_n_steps=1 (Lightning), {again}"
    if result.doubt == "points":
        return "the loss is logged too seldom, or at different steps", often
    if result.doubt == "mean":
        return f"they parted after step {run.last_step}, the last logged, or were resumed", often
    return _explain_unpaired(result, command, again)


def _explain_unpaired(result: Comparison, command: str, again: str) -> tuple[str, str]:
    reasons = result.unpaired_by
    by_seeds = f"or give three seeds of one side: fusezoo-compare {_SEEDS} {_quoted(result.run)}"
    if "layers" in result.baseline.config and result.baseline.summary:
        by_seeds = (
            "or train seeds: fusezoo-train --multirun layers=stock,fused seed=0,1,2 "
            "run_dir=runs/seeds (with your settings), then: fusezoo-compare runs/seeds"
        )
    if "models" in reasons:
        return "these are different models", f"to see which is better: {command} --rank"
    if "weights" in reasons:
        cause = "the seeds differ, or the seed is set only after the model is built"
        return cause, f"with one seed, {again}; {by_seeds}"
    if "batches" in reasons:
        cause = "the data, its order, its padding or the batch size differs"
        return cause, f"with one data seed and batch size, {again}; {by_seeds}"
    if "masks" in reasons:
        return f"dropout: {_KEEP_MASKS}", f"with the same masks, {again}; {by_seeds}"
    if swept := swept_keys([result.baseline, result.run]):
        also = f"; or dropout: {_dropouts(result)}, and {_KEEP_MASKS}" if _dropouts(result) else ""
        return (
            f"they differ in {', '.join(swept[:3])}{also}",
            f"to see which is better: {command} --rank",
        )
    if _dropouts(result):
        return (
            f"dropout: {_dropouts(result)}, and {_KEEP_MASKS}",
            f"with the same masks, {again}; {by_seeds}",
        )
    others = f"another seed or data order; or dropout, as {_KEEP_MASKS}"
    main = result.gaps[0]
    step = main.differences.first_step
    if _could_be_bfloat16(result, main.at(step)[0]):
        return (
            f"16-bit rounding, as the logs state no precision and float32 is assumed; or {others}",
            f"if they trained in bfloat16: {command} --precision bf16; {by_seeds}",
        )
    if step > 1:
        others = f"they parted before step {step}, the first that is logged; or {others}"
    return others, f"with one seed and {_RECORD}, {again}; {by_seeds}"


def _quoted(run: Run) -> str:
    return shlex.quote(str(run.path))


def _is_recorded(result: Comparison) -> bool:
    return bool(result.baseline.evidence and result.run.evidence)


def _dropouts(result: Comparison) -> str | None:
    for key, value in (result.baseline.config | result.run.config).items():
        # A config also has rates for heads that the model may lack.
        is_rate = re.fullmatch(r"(?!.*(summary|classifier)).*(dropout|pdrop|drop_rate).*", key)
        if is_rate and re.fullmatch(r"0?\.0*[1-9]\d*", value):
            return f"{key} is {value}"
    return None


def _could_be_a_resume(gaps: Gaps) -> bool:
    is_a_mean = gaps.differences.interval > 1 and columns.split_of(gaps.metric) == "train"
    return is_a_mean and len(gaps.too_wide) == 1 and math.isfinite(gaps.largest)


def _could_be_bfloat16(result: Comparison, difference: float) -> bool:
    is_unknown = not (result.baseline.precision and result.run.precision)
    return is_unknown and difference <= NOISE["bf16"].loss * loss_scale(result.baseline.loss)
