"""Reads a metrics.csv: ours, a Lightning CSVLogger's, or one that a spreadsheet has re-saved."""

import codecs
import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from fusezoo.compare.errors import UnusableInput

Curve = dict[int, float]
"""Values by step, in order of step."""

_Row = tuple[int, list[str]]

_GROUPING_SPACES = re.compile("[ '\u00a0\u202f]")
# "1,234" and "1.234" are a thousand and more in one country, and little over one in another.
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_WITH_ONE_MARK = re.compile(r"-?\d*([.,])\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*(?!\1)([.,]\d+)?")


class MetricsTable:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = _decode(path.read_bytes())
        delimiter, self.columns, self._rows = _split(text, path)
        self._step_column = _step_column(self.columns)
        cells = [cell for _, row in self._rows for cell in row]
        self._decimal_mark = _decimal_mark(cells, delimiter)

    def curve(self, column: str) -> Curve:
        """The filled cells of a column. Where a resumed run repeats a step, the later row wins."""
        index = self.columns.index(column)
        values = {}
        for line, row in self._rows:
            if not row[index]:
                continue
            step = self._number(line, row, self._step_column)
            if not (step.is_integer() and 0 <= step < 2**53):
                raise UnusableInput(f"{self.path}, line {line}: {step} is not a step number")
            values[int(step)] = self._number(line, row, index)
        return dict(sorted(values.items()))

    def _number(self, line: int, row: list[str], index: int) -> float:
        cell = _GROUPING_SPACES.sub("", row[index]).replace("\u2212", "-")
        grouped = _GROUPED.fullmatch(cell)
        # A spreadsheet that misread 2.345678 writes 2.345.678, so only a step may look like that.
        trusted = grouped and (index == self._step_column or grouped[3] or not grouped[2])
        if grouped and trusted and grouped[1] != self._decimal_mark:
            cell = cell.replace(grouped[1], "")
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            raise UnusableInput(
                f"{self.path}, line {line}: {self.columns[index]} is {row[index]!r}, not a number"
            ) from None


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _step_column(cells: list[str]) -> int:
    return [cell.lower() for cell in cells].index("step")


def _is_header(cells: list[str]) -> bool:
    return "step" in map(str.lower, cells) and sum(map(bool, cells)) > 1


def _split(text: str, path: Path) -> tuple[str, list[str], list[_Row]]:
    """The delimiter, the header, and the rows below it with their line numbers."""
    lines = io.StringIO(text, newline=None).readlines()
    try:
        delimiter, start = _find_header(lines, path)
        reader = csv.reader(lines[start:], delimiter=delimiter)
        (_, header), *rows = [
            (start + reader.line_num, [cell.strip() for cell in row]) for row in reader
        ]
    except csv.Error as error:
        raise UnusableInput(f"{path} is not a CSV file: {error}") from None
    if rows and not lines[-1].endswith("\n") and len(rows[-1][1]) < len(header):
        rows.pop()  # Torn by a kill, perhaps in the middle of a number.
    for line, row in rows:
        if any(row[len(header) :]):
            raise UnusableInput(f"{path}, line {line}: {len(row)} cells, for {len(header)} columns")
        row.extend([""] * (len(header) - len(row)))
    return delimiter, header, [(line, row) for line, row in rows if any(row) and row != header]


def _find_header(lines: list[str], path: Path) -> tuple[str, int]:
    """The last line that names a step column before the numbers begin: a title may name one too."""
    found = None
    for number, line in enumerate(lines):
        if found and re.match(r'[\s,;"]*-?\d', line):
            break
        for delimiter in "\t,;":
            if _is_header([cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]):
                found = delimiter, number
    if found is None:
        cause = "has no header row with a 'step' column" if "".join(lines).strip() else "is empty"
        raise UnusableInput(f"{path} {cause}")
    return found


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    guess = "."
    for cell in cells:
        if _AMBIGUOUS.fullmatch(cell):
            guess = "," if "," in cell and delimiter != "," else guess
        elif match := _WITH_ONE_MARK.fullmatch(cell):
            return match[1]
    return guess
