"""Joins the logs of a run that was resumed into a new folder, as Lightning's versions are."""

import dataclasses
import re

import numpy as np

from fusezoo.compare.curve import Curve
from fusezoo.compare.readers.columns import split_of
from fusezoo.compare.readers.log import Log

# Lightning's, and the Trainer's for TensorBoard.
_NUMBERED_FOLDER = re.compile(r"version_\d+|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_.*")
# A resumed run is often told to go further.
_LENGTHS = ("max_steps", "max_epochs", "num_train_epochs")


def join_resumed(logs: list[Log]) -> list[Log]:
    runs: list[Log] = []
    continued: list[Log] = []
    for log in logs:
        beginnings = [run for run in runs if _continues(log, run)]
        if not beginnings:
            runs.append(log)
            continue
        # Of equals, the latest: two runs may be resumed from one, or each from its own.
        best = min(reversed(beginnings), key=lambda run: _distance(run, log, run in continued))
        continued.append(best)
        runs.insert(runs.index(best) + continued.count(best), _joined(best, log))
    return [run for run in runs if run not in continued]


def _longest(log: Log) -> Curve:
    """A validation loss may be logged by batch, on another count."""
    by_rank = {(split_of(n) == "train", len(curve)): curve for n, curve in log.curves.items()}
    return by_rank[max(by_rank)]


def _continues(later: Log, earlier: Log) -> bool:
    if not (
        later.curves.keys() & earlier.curves.keys()
        and later.path.resolve().parent == earlier.path.resolve().parent
        and all(_NUMBERED_FOLDER.fullmatch(log.path.name) for log in (later, earlier))
    ):
        return False
    a, b = _longest(earlier), _longest(later)
    if later.evidence:
        starts_late = not later.evidence.weights
    else:
        starts_late = b.first_step > (b.interval if len(b) > 1 else 0) or b.first_step > a.last_step
    # One that gets no further is a second attempt at the same steps, and worth comparing.
    return starts_late and a.first_step < b.first_step and a.last_step < b.last_step


def _distance(earlier: Log, later: Log, is_taken: bool) -> tuple[int, int, bool]:
    changes = {key for key, _ in earlier.config.items() ^ later.config.items()}
    seam = _longest(later).first_step - _longest(earlier).last_step
    return sum(not key.endswith(_LENGTHS) for key in changes), abs(seam), is_taken


def _steps_skipped(earlier: Log, later: Log) -> int:
    """Lightning's loggers skip a number on resuming from a checkpoint saved between epochs."""
    loss, skipped = _longest(later), earlier.steps_skipped
    if loss.interval > 1 or not later.path.name.startswith("version_"):
        return 0
    due = _longest(earlier).last_step + 1
    if later.evidence and (done := later.evidence.batches) and done.interval == 1:
        due = done.first_step - 1 + _longest(earlier).first_step
    return skipped + (loss.first_step - skipped == due + 1)


def _joined(earlier: Log, later: Log) -> Log:
    skipped = _steps_skipped(earlier, later)
    later = later.shifted(-skipped)
    resumed_at = _longest(later).first_step
    curves = {}
    for name in earlier.curves | later.curves:
        before = earlier.curves.get(name, Curve.of())
        if curve := before.where(before.steps < resumed_at).then(
            later.curves.get(name, Curve.of())
        ):
            curves[name] = curve
    a, b = earlier.evidence, later.evidence
    so_far = earlier.wall_time.values.max(initial=0)
    return dataclasses.replace(
        later,
        path=earlier.path,
        continued_in=[*earlier.continued_in, later.path],
        steps_skipped=skipped,
        curves=curves,
        wall_time=earlier.wall_time.then(
            Curve(later.wall_time.steps, later.wall_time.values + so_far)
        ),
        rows=np.append(earlier.rows[earlier.rows < resumed_at], later.rows),
        config=earlier.config | later.config,
        evidence=a.then(b) if a and b else a or b,
        notes=[*earlier.notes, *later.notes],
    )
