"""Finds run folders and reads them."""

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers.evidence_file import FILE_NAME, Evidence, read_evidence
from fusezoo.compare.readers.metrics_csv import Curve, MetricsTable

_METRICS = "metrics.csv"
_NEWEST_SUMMARY_VERSION = 1
# In order of preference, matched against names such as "train/loss" with "_" between the words.
_TRAIN_COLUMNS = [
    r"(train(ing)?_)?loss_step",
    r"train(ing)?_loss",
    r"loss(_train)?|energy",
    r"(?!.*(val|test)).*loss.*",
]
_VALIDATION_COLUMNS = [r"e?val(id|idation)?_loss(_epoch)?", r".*(val.*loss|loss.*val).*"]
# These say where a run is kept and how it was started, not what it computes.
_BOOKKEEPING_KEYS = ("run_dir", "resume", "overwrite")


@dataclass(eq=False)
class Run:
    path: Path
    metric: str
    loss: Curve
    val_loss: Curve = field(default_factory=dict)
    wall_time: Curve = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    evidence: Evidence | None = None
    sweep: Path | None = None
    name: str = ""

    @property
    def last_step(self) -> int:
        return next(reversed(self.loss))

    @property
    def precision(self) -> str:
        if self.evidence:
            return self.evidence.precision
        return self.config.get("trainer.precision") or self.config.get("precision") or "32-true"

    @property
    def kernel_calls(self) -> dict[str, int]:
        calls = self.summary.get("kernel_calls")
        items = calls.items() if isinstance(calls, dict) else ()
        return {kernel: count for kernel, count in items if isinstance(count, int) and count}

    def figure(self, key: str) -> float | None:
        """A finite number from the summary."""
        value = self.summary.get(key)
        return value if isinstance(value, int | float) and math.isfinite(value) else None


def load_runs(paths: Sequence[Path], metric: str | None = None) -> list[Run]:
    """The runs at or below each path, in order. Within a sweep, stock runs come first."""
    runs = []
    for path in paths:
        try:
            found = [_load_run(file, metric) for file in _find_metrics_files(path)]
        except OSError as error:
            raise UnusableInput(f"cannot read {error.filename}: {error.strerror}") from None
        for run in found:
            run.sweep = path if len(found) > 1 else None
        runs += sorted(found, key=lambda run: run.config.get("layers") != "stock")
    if len(runs) < 2:
        raise UnusableInput(f"{paths[0]} is a single run; a comparison needs two or more")
    _name(runs)
    return runs


def _find_metrics_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UnusableInput(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders.sort(key=_natural_order)
        if _METRICS in names:
            files.append(Path(folder) / _METRICS)
            subfolders.clear()
        elif "config.yaml" in names and not Path(folder).name.startswith("."):
            raise UnusableInput(f"{folder} has no {_METRICS}: that run never took a step")
    if not files:
        raise UnusableInput(f"{path} has no {_METRICS}, nor has any folder below it")
    return files


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _load_run(file: Path, metric: str | None) -> Run:
    table = MetricsTable(file)
    val_column = _find_column(table, _VALIDATION_COLUMNS)
    column = metric or _find_column(table, _TRAIN_COLUMNS) or val_column
    if column is None or column not in table.columns:
        raise UnusableInput(
            f"{file} has no {repr(metric) if metric else 'loss'} column with values; "
            f"give --metric one of: {', '.join(filter(None, table.columns))}"
        )
    run = Run(file, column, table.curve(column))
    if not run.loss:
        raise UnusableInput(f"{file} has no values of {column}")
    if val_column and val_column != column:
        run.val_loss = table.curve(val_column)
    if "wall_time" in table.columns:
        run.wall_time = table.curve("wall_time")
    # A file under another name is a loose export: its neighbours may be about another run.
    if file.name == _METRICS:
        run.path = folder = file.parent
        run.config = _read_config(folder / "config.yaml") or _read_config(folder / "hparams.yaml")
        run.summary = _read_summary(folder / "summary.json")
        run.evidence = read_evidence(folder / FILE_NAME)
    return run


def _find_column(table: MetricsTable, patterns: list[str]) -> str | None:
    for pattern in patterns:
        for column in table.columns:
            if re.fullmatch(pattern, re.sub(r"\W+", "_", column.lower())) and table.curve(column):
                return column
    return None


def _read_config(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    try:
        # BaseLoader keeps every value as text, and builds no objects from Lightning's tags.
        config = _flatten(yaml.load(path.read_bytes(), yaml.BaseLoader) or {})
    except (yaml.YAMLError, RecursionError) as error:
        raise UnusableInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return {key: value for key, value in config.items() if key not in _BOOKKEEPING_KEYS}


def _flatten(value: Any, key: str = "") -> dict[str, str]:
    if not isinstance(value, dict):
        return {key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}
    flat: dict[str, str] = {}
    for name, item in value.items():
        flat |= _flatten(item, f"{key}.{name}" if key else name)
    return flat


def _read_summary(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        summary = dict(json.loads(path.read_bytes()))
        too_new = summary.get("format_version", 1) > _NEWEST_SUMMARY_VERSION
    except (ValueError, TypeError) as error:
        raise UnusableInput(f"{path} is damaged: {error}") from None
    if too_new:
        raise UnusableInput(f"{path} was written by a newer fusezoo; upgrade to read it")
    return summary


def _name(runs: list[Run]) -> None:
    """Names each run by its path, without the beginning that all the paths share."""
    paths = [Path(os.path.abspath(run.path)).parts for run in runs]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    for run, parts in zip(runs, paths, strict=True):
        run.name = Path(*parts[shared:]).as_posix()
