"""Makes runs of logs: which columns are losses, in what precision, under what name."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fusezoo.compare.curve import Curve
from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers import columns
from fusezoo.compare.readers.log import Log
from fusezoo.compare.readers.resumed import join_resumed
from fusezoo.compare.readers.settings import precision_in, precision_named
from fusezoo.compare.readers.sources import Source, find_sources

_SEED_IN_A_NAME = re.compile(r"seed\W?_?(\d+)", re.IGNORECASE)


@dataclass(eq=False)
class Run(Log):
    losses: dict[str, Curve] = field(default_factory=dict)
    """The curves that are compared. The first is the main one, whatever the columns' order."""
    precision: str | None = None
    sweep: Path | None = None
    name: str = ""

    @property
    def metric(self) -> str:
        return next(iter(self.losses))

    @property
    def loss(self) -> Curve:
        return self.losses[self.metric]

    @property
    def last_step(self) -> int:
        return self.loss.last_step

    @property
    def counts_from_zero(self) -> bool:
        """As Lightning's loggers do: steps 0, 1, 2, or 49, 99, 149."""
        return self.loss.first_step == self.loss.interval - 1

    @property
    def val_metric(self) -> str | None:
        return next((name for name in self.losses if columns.split_of(name) == "validation"), None)

    @property
    def val_loss(self) -> Curve:
        return self.losses[self.val_metric] if self.val_metric else Curve.of()

    @property
    def overall_mean(self) -> Curve:
        """The Trainer's one `train_loss`, which also covers the steps after the last `loss`."""
        twins = (n for n in self.curves if columns.meaning(n) == columns.meaning(self.metric))
        name = next((n for n in twins if n != self.metric and len(self.curves[n]) == 1), None)
        return self.curves[name] if name else Curve.of()

    @property
    def kernel_calls(self) -> dict[str, int]:
        calls = self.summary.get("kernel_calls")
        items = calls.items() if isinstance(calls, dict) else ()
        return {kernel: count for kernel, count in items if isinstance(count, int) and count}

    def figure(self, key: str) -> float | None:
        """A finite number from the summary."""
        value = self.summary.get(key)
        return value if isinstance(value, int | float) and math.isfinite(value) else None


def load_runs(
    paths: Sequence[Path],
    metric: str | None = None,
    precision: str | None = None,
    skip_unusable: bool = False,
) -> tuple[list[Run], list[str]]:
    """The runs at or below each path, in order, and why any run of a sweep was left out.

    Within a sweep, stock runs come first.
    """
    left_out: list[str] = []
    origins: dict[Path, Path] = {}
    logs = []
    try:
        # Every path is looked at before any is read, so that a missing or huge one fails at once.
        for path, sources in [(path, find_sources(path)) for path in paths]:
            found, errors = _read(sources, metric, skip_unusable)
            left_out += [f"left out: {error}" for error in errors]
            origins |= {log.path: path for log in found}
            logs += sorted(found, key=lambda log: log.config.get("layers") != "stock")
    except OSError as error:
        raise UnusableInput(f"cannot read {error.filename}: {error.strerror}") from None
    runs = [_run(log, metric, precision) for log in join_resumed(logs)]
    if len(runs) < 2:
        resumed = ", resumed in another folder" if runs[0].continued_in else ""
        raise UnusableInput(f"{paths[0]} is a single run{resumed}; a comparison needs two or more")
    for run in runs:
        places = {(r.path, r.label) for r in runs if origins[r.path] == origins[run.path]}
        run.sweep = origins[run.path] if len(places) > 1 else None
    _name(runs)
    return list(_counted_alike(runs)), left_out


def _read(sources: list[Source], metric: str | None, skip: bool) -> tuple[list[Log], list[str]]:
    found, errors = [], []
    for source in sources:
        try:
            logs = source(metric)
        except UnusableInput as error:
            if not skip:
                raise
            errors.append(str(error))
            continue
        for log in logs:
            if _compared(log, metric):
                found.append(log)
            elif skip or log.may_be_no_run:
                errors.append(_lacks_a_loss(log, metric))
            else:
                raise UnusableInput(_lacks_a_loss(log, metric))
    if not found:
        raise UnusableInput(errors[0])
    return found, errors


def _lacks_a_loss(log: Log, metric: str | None) -> str:
    where = f"{log.label} in {log.path}" if log.label else log.path
    choice = f"; give --metric one of: {', '.join(log.columns)}" if log.columns else ""
    return f"{where} has no {repr(metric) if metric else 'loss'} column with values{choice}"


def _compared(log: Log, metric: str | None) -> list[str]:
    def preference(name: str) -> tuple[int, bool, int, str]:
        split, stem = columns.meaning(name)
        order = ("train", "validation", "test").index(split)
        return order, stem not in ("loss", "total_loss"), -len(log.curves[name]), name.lower()

    names = sorted(log.curves, key=preference)
    losses = list(filter(columns.is_loss, names)) or list(filter(columns.is_stand_in, names))[:1]
    if metric is None:
        return list(_without_twins(log, losses))
    alike = (name for name in names if columns.meaning(name) == columns.meaning(metric))
    if (chosen := metric if metric in names else next(alike, None)) is None:
        return []
    validation = [name for name in losses if columns.split_of(name) == "validation"]
    return list(dict.fromkeys([chosen, *validation]))


def _without_twins(log: Log, losses: list[str]) -> Iterator[str]:
    """Leaves out two that are no curves by step. A NaN in them counts."""
    seen = set()
    for name in losses:
        split, stem = columns.meaning(name)
        is_overall_mean = split == "train" and (split, stem) in seen and len(log.curves[name]) == 1
        # Lightning's `val_loss_step`, beside `val_loss_epoch`, is by batch and not by step.
        is_by_batch = stem.endswith("_step") and (split, stem.removesuffix("_step")) in seen
        if not (is_overall_mean or is_by_batch):
            yield name
        seen.add((split, stem))


def _run(log: Log, metric: str | None, precision: str | None) -> Run:
    run = Run(**vars(log), losses={name: log.curves[name] for name in _compared(log, metric)})
    stated = precision_named(log.evidence.precision) if log.evidence else precision_in(log.config)
    run.precision = stated or precision
    if precision and run.precision != precision:
        run.notes = [*run.notes, f"it states its precision ({stated}), so --precision is not used"]
    if not run.config and (seed := _SEED_IN_A_NAME.search(name := log.label or log.path.name)):
        run.config = {"name": name.replace(seed[0], "").strip("-_ "), "seed": seed[1]}
    return run


def _name(runs: list[Run]) -> None:
    """Names each run by its path, without the beginning that all the paths share."""
    paths = [(*Path(os.path.abspath(run.path)).parts, *filter(None, [run.label])) for run in runs]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    for run, parts in zip(runs, paths, strict=True):
        later = "".join(f"+{path.name}" for path in run.continued_in)
        run.name = "/".join(parts[shared:]) + later


def _counted_alike(runs: list[Run]) -> Iterator[Run]:
    """Beside a run that counts its steps from 1, one that counts from 0 is renumbered."""
    from_one = [run.loss.steps for run in runs if run.loss.first_step == run.loss.interval]
    for run in runs:
        if run.counts_from_zero and any(np.array_equal(run.loss.steps + 1, s) for s in from_one):
            run = run.shifted(1)
            run.losses = {name: run.curves[name] for name in run.losses}
            run.notes = [*run.notes, "it counts steps from 0, so they are shifted by one"]
        yield run
