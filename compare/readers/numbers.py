"""Numbers as spreadsheets write them, with either decimal mark and with thousands grouped."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fusezoo.compare.curve import Values

Cells = NDArray[np.object_]
Mask = NDArray[np.bool_]

_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "\u2013", "\u2014"}
# U+FFFD is what a no-break space in a legacy encoding was read as.
_GROUPING_SPACE = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f\ufffd](?=\d{3})")
# "1,234" and "1.234" are a thousand and more in one country, and little over one in another.
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_WITH_DECIMALS = re.compile(r"-?(?:\d*|[1-9]\d{0,2}(?:[.,]\d{3})+)([.,])\d+(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*(?!\1)([.,]\d+)?")
_OTHER = {".": ",", ",": "."}


def decimal_mark(steps: Cells, columns: Iterable[Iterable[str]]) -> tuple[str, str | None]:
    """The mark, and if it had to be guessed, a cell that could also be read another way."""
    doubtful = None
    for cell in (cell.strip() for column in columns for cell in column):
        if _AMBIGUOUS.fullmatch(cell):
            doubtful = doubtful or cell
        elif (match := _WITH_DECIMALS.fullmatch(cell)) and cell.count(match[1]) == 1:
            return match[1], None
    # A step has no fraction, so the mark in "1,500" groups.
    for cell in map(str.strip, steps):
        if (match := _AMBIGUOUS.fullmatch(cell)) and not cell.endswith("000"):
            return _OTHER[match[1]], None
    return (",", doubtful) if doubtful and "," in doubtful else (".", None)


def parse(cells: Cells, mark: str, heading: str, whole: bool = False) -> tuple[Values, Mask, Mask]:
    """The numbers, which cells have one, and which have something else."""
    values, filled, bad = np.full(len(cells), np.nan), cells != "", np.zeros(len(cells), bool)
    text = cells[filled]
    with contextlib.suppress(ValueError):
        if mark == ".":
            values[filled] = text.astype(np.float64)
            return values, filled, bad
        if not any("." in cell for cell in text):
            values[filled] = [float(cell.replace(",", ".")) for cell in text]
            return values, filled, bad
    for row in np.flatnonzero(filled).tolist():
        cell = cells[row].strip()
        try:
            values[row] = _number(cell, mark, whole)
        except ValueError:
            # A resumed run may have written the header again.
            filled[row], bad[row] = False, cell.lower() not in _EMPTY and cell != heading
    return values, filled, bad


def _number(cell: str, mark: str, whole: bool) -> float:
    if cell.isdecimal():
        return float(cell)
    cell = _GROUPING_SPACE.sub("", cell).replace("\u2212", "-")
    grouped = _GROUPED.fullmatch(cell)
    # A spreadsheet that misread 2.345678 writes 2.345.678, so only a step may look like that.
    if grouped and grouped[1] != mark and (whole or grouped[3] or not grouped[2]):
        cell = cell.replace(grouped[1], "")
    return float(cell.replace(",", "."))
