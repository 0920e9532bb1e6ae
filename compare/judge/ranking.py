"""Orders runs that differ on purpose, for `--rank`."""

import collections
import math
from dataclasses import dataclass

from fusezoo.compare.judge.faults import hidden_nan, non_finite, truncation
from fusezoo.compare.judge.gaps import shared_losses
from fusezoo.compare.judge.settings import telling_differences
from fusezoo.compare.judge.study import warnings_about
from fusezoo.compare.readers.runs import Run

_SETTINGS_IN_A_LABEL = 4


@dataclass
class Place:
    run: Run
    label: str
    metric: str
    loss: float
    failure: str | None
    """Why the run comes last, whatever its loss."""


@dataclass
class Ranking:
    places: list[Place]
    warnings: list[str]

    @property
    def runs(self) -> list[Run]:
        return [place.run for place in self.places]

    @property
    def metric(self) -> str:
        return self.places[0].metric

    @property
    def best(self) -> list[Place]:
        """More than one if they tie, and none if every run failed."""
        return [p for p in self.places if not p.failure and p.loss == self.places[0].loss]


def rank_runs(runs: list[Run], by_main_metric: bool) -> Ranking:
    failures = {run: _failure(run) for run in runs}
    sound = [run for run in runs if not failures[run]] or runs
    warnings = warnings_about(runs)
    metrics = {run: run.metric for run in runs}
    if not by_main_metric and (validated := [run for run in sound if run.val_metric]):
        first = validated[0]
        names = {run: shared_losses(first, run).get(first.val_metric or "") for run in runs}
        if lacking := [run.name for run in sound if not names[run]]:
            warnings.append(f"{lacking[0]} has no {first.val_metric}, so training losses count")
        else:
            metrics = {run: names[run] or first.val_metric or "" for run in runs}
    places = []
    for run, label in zip(runs, _labels(runs), strict=True):
        curve = run.losses.get(metrics[run])
        loss = curve.last_value if curve else math.nan
        places.append(Place(run, label, metrics[run], loss, failures[run]))
    places.sort(key=lambda place: math.inf if place.failure else place.loss)
    warnings += [f"{run.name} is truncated: {cause}" for run in sound if (cause := truncation(run))]
    ends = [run.losses[metrics[run]].last_step for run in sound if metrics[run] in run.losses]
    if max(ends) > 1.1 * min(ends) + 1:
        warnings.append(f"the losses are taken at different steps, {min(ends)} to {max(ends)}")
    return Ranking(places, warnings)


def _failure(run: Run) -> str | None:
    if faults := non_finite(run):
        return faults[0].removeprefix(f"{run.name}: ")
    return "it diverged" if run.summary.get("status") == "diverged" else hidden_nan(run)


def _labels(runs: list[Run]) -> list[str]:
    """The settings that differ, and the run's name where those do not tell it apart."""
    differences = telling_differences(runs)
    # Those that every run has, and that take the most values, say the most.
    telling = sorted(differences, key=lambda k: (None in differences[k], -len({*differences[k]})))
    keys = [key for key in differences if key in telling[:_SETTINGS_IN_A_LABEL]]
    labels = [
        " ".join(f"{key}={run.config[key]}" for key in keys if key in run.config) for run in runs
    ]
    counts = collections.Counter(labels)
    return [
        run.name if not label else f"{label} ({run.name})" if counts[label] > 1 else label
        for run, label in zip(runs, labels, strict=True)
    ]
