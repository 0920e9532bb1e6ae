"""Turns rows of text into runs, for CSV and JSON alike. Rows come in blocks, to bound memory.

A table has a column for each quantity, or names it in a `tag` column beside a `value`. It may hold
several runs: named in a `run` column, or as W&B does in headings such as `RUN - train/loss`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusezoo.compare.curve import Curve, Steps, Values
from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers import columns, numbers
from fusezoo.compare.readers.log import Log
from fusezoo.compare.readers.numbers import Cells

_RUN = ("run", "run_name", "run_id", "dir_name")
_TAG = ("tag", "key", "metric")
_SPLIT = ("split", "phase", "stage", "mode")
_TWINS = ("__MIN", "__MAX")
_TIME = "wall time"
_EARLIEST_DATE = 1e9  # In seconds since 1970.


@dataclass
class Block:
    cells: Mapping[str, Cells]
    """By heading. An empty cell is ""."""
    lines: Steps
    sample: Sequence[str] = ()
    """Cells of columns that were not needed. They may still show the decimal mark."""


def is_needed(heading: str, metric: str | None) -> bool:
    name = heading.rpartition(" - ")[2]
    is_key = columns.find([heading], [*columns.STEP, *columns.TIME, *_RUN, *_TAG, *_SPLIT])
    return not name.upper().endswith(_TWINS) and bool(is_key or columns.is_wanted(name, metric))


def read_table(path: Path, blocks: Iterable[Block], metric: str | None) -> list[Log]:
    table, rows = _Table(path, metric), 0
    for block in blocks:
        table.add(block)
        rows += len(block.lines)
    if not rows:
        raise UnusableInput(f"{path} has no rows, so no loss column with values")
    return table.logs()


class _Table:
    def __init__(self, path: Path, metric: str | None) -> None:
        self._path, self._metric = path, metric
        self._mark = self._doubtful = ""
        self._names: dict[str, None] = {}
        self._points: dict[str, dict[str, list[tuple[Steps, Values]]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._rows: dict[str, list[Steps]] = defaultdict(list)
        self._losses: dict[str, set[str]] = defaultdict(set)

    def add(self, block: Block) -> None:
        step = columns.find((h for h in block.cells if " - " not in h), columns.STEP)
        if step is None:
            raise UnusableInput(f"{self._path}, line {block.lines[0]}: there is no 'step' column")
        if not self._mark and len(block.lines):
            losses_first = sorted(
                block.cells, key=lambda heading: not columns.is_wanted(heading, None)
            )
            samples = [*(block.cells[heading][:5000] for heading in losses_first), block.sample]
            self._mark, doubtful = numbers.decimal_mark(block.cells[step], samples)
            self._doubtful = doubtful or ""
        for run, name_of, part in self._parts(block):
            self._add_part(part, step, run, name_of)

    def _parts(self, block: Block) -> Iterator[tuple[str, dict[str, str], Block]]:
        """The rows of each run and tag, with the name of the quantity under each heading."""
        value = columns.find(block.cells, ["value"])
        keys = [columns.find(block.cells, choices) for choices in (_RUN, _TAG, _SPLIT)]
        if not value:
            keys[1] = None
        if not any(keys) or not len(block.lines):
            yield "", {heading: self._name(heading) for heading in block.cells}, block
            return
        rows = defaultdict(list)
        cells = (block.cells[key] if key else [""] * len(block.lines) for key in keys)
        for row, group in enumerate(zip(*cells, strict=True)):
            rows[tuple(map(str.strip, group))].append(row)
        for (run, tag, split), chosen in rows.items():
            prefix = f"{split}/" if columns.names_a_split(split) else ""
            names = {h: prefix + (tag if h == value and tag else h) for h in block.cells}
            part = {heading: column[chosen] for heading, column in block.cells.items()}
            yield run, names, Block(part, block.lines[chosen])

    def _name(self, heading: str) -> str:
        """TensorBoard's export may have its tag in the file's name."""
        tag = re.search(r"[-_]tag-(.+)", self._path.stem)
        return tag[1] if tag and heading == "Value" and self._metric != heading else heading

    def _add_part(self, block: Block, step: str, run: str, name_of: dict[str, str]) -> None:
        steps, _, _ = numbers.parse(block.cells[step], self._mark, step, whole=True)
        numbered = (steps == np.floor(steps)) & (steps >= 0) & (steps < 2**53)
        whole_steps = np.where(numbered, steps, 0).astype(np.int64)
        # Not `eval/runtime`.
        time = columns.find((h for h in name_of if columns.split_of(h) == "train"), columns.TIME)
        for heading, name in name_of.items():
            if name.upper().endswith(_TWINS):
                continue
            label, _, name = name.rpartition(" - ")
            self._names[name] = None
            if heading != time and not columns.is_wanted(name, self._metric):
                continue
            values, filled, bad = numbers.parse(block.cells[heading], self._mark, heading)
            if columns.is_loss(name) and not label:
                self._losses[run].add(name)
            # A column that is all text, such as dates, is passed over unless it is a loss.
            if filled.any() or columns.is_loss(name):
                self._refuse(block, heading, bad, "a number")
            if heading == time and name != self._metric:
                name, filled = _TIME, filled & numbered
            self._refuse(block, step, filled & ~numbered, "a step number")
            if filled.any():
                self._points[label or run][name].append((whole_steps[filled], values[filled]))
        # W&B's rows are those of all its runs, and it spells a NaN out: its runs get none.
        self._rows[run].append(whole_steps[numbered])

    def _refuse(self, block: Block, heading: str, bad: numbers.Mask, expected: str) -> None:
        if bad.any():
            row = bad.argmax()
            raise UnusableInput(
                f"{self._path}, line {block.lines[row]}: {heading} is "
                f"{block.cells[heading][row][:60]!r}, not {expected}"
            )

    def logs(self) -> list[Log]:
        labels = [label for label, points in self._points.items() if points.keys() - {_TIME}]
        return [self._log(label) for label in labels or [""]]

    def _log(self, label: str) -> Log:
        log = Log(self._path, label, list(filter(None, self._names)))
        if self._doubtful:
            log.notes.append(
                f"numbers such as {self._doubtful} are ambiguous, and were read with a decimal "
                "comma; if the comma groups thousands, save the file without it"
            )
        points = self._points[label]
        for name in list(points):
            steps, values = map(np.concatenate, zip(*points.pop(name), strict=True))
            curve = Curve.of(steps, values)
            if name == _TIME:
                is_a_clock = 4 * (np.diff(curve.values) < 0).sum() < len(curve)  # Not durations.
                log.wall_time = since_start(curve) if is_a_clock else Curve.of()
                continue
            log.curves[name] = curve
            if 2 < 2 * len(curve) <= len(steps) and columns.is_loss(name):
                log.notes.append(f"{name} has several rows for a step, of which the last counts")
        log.blank = sorted(self._losses[label] - log.curves.keys())
        if self._rows[label]:
            log.rows = np.concatenate(self._rows.pop(label))
        return log


def since_start(times: Curve) -> Curve:
    """Seconds, from times that may be dates in seconds or milliseconds."""
    if not times or not (start := times.values.min()) > _EARLIEST_DATE:
        return times
    return Curve(times.steps, (times.values - start) / (1e3 if start > 1e3 * _EARLIEST_DATE else 1))
