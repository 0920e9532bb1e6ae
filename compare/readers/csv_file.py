"""Reads CSV: ours, Lightning's, W&B's and TensorBoard's exports, and what spreadsheets re-save."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers import columns
from fusezoo.compare.readers.log import Log, open_text
from fusezoo.compare.readers.table import Block, is_needed, read_table

_LINES_SEARCHED = 200
_CELLS_IN_A_BLOCK = 400_000


def read_csv(path: Path, metric: str | None = None) -> list[Log]:
    try:
        return read_table(path, _blocks(path, metric), metric)
    except csv.Error as error:
        raise UnusableInput(f"{path} is not a CSV file: {error}") from None


def _blocks(path: Path, metric: str | None) -> Iterator[Block]:
    import pandas  # Only now, so that --help and the other formats do not wait for it.

    with open_text(path) as file:
        head = list(itertools.islice(file, _LINES_SEARCHED))
        (last_line,) = collections.deque(itertools.chain([""], head, file), maxlen=1)
    delimiter, header, start = _find_header(head, path)
    # Torn by a kill, perhaps in the middle of a number.
    is_torn = not last_line.endswith("\n") and len(_split(last_line, delimiter)) < len(header)
    while not header[-1]:
        header.pop()
    # Spare columns take in trailing separators, and show up a row that has too many cells.
    width = 1 + max(len(_split(line, delimiter)) for line in head)
    headings = _distinct(header)
    needed = {i: heading for i, heading in enumerate(headings) if is_needed(heading, metric)}
    spare = range(len(header), width)
    sample = [cell for line in head[start:] for cell in _split(line, delimiter)]
    yield Block(dict.fromkeys(headings, np.empty(0, object)), np.empty(0, np.int64))

    with open_text(path) as file:
        collections.deque(itertools.islice(file, start), maxlen=0)
        try:
            frames: Any = pandas.read_csv(
                file,
                sep=delimiter,
                names=range(width),
                index_col=False,
                # Making a string of each cell takes most of the time, and a byte is soon made.
                dtype={i: object if i in needed or i in spare else "S1" for i in range(width)},
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                chunksize=1 + _CELLS_IN_A_BLOCK // width,
            )
            for frame, following in itertools.pairwise(itertools.chain[Any](frames, [None])):
                rows = frame.iloc[:-1] if is_torn and following is None else frame
                lines, extra = rows.index.to_numpy() + start + 1, rows[list(spare)].to_numpy()
                for row, column in np.argwhere(extra != ""):
                    if extra[row, column].strip():
                        count = len(header) + np.flatnonzero(extra[row])[-1] + 1
                        raise UnusableInput(
                            f"{path}, line {lines[row]}: {count} cells, for {len(header)} columns"
                        )
                yield Block({name: rows[i].to_numpy() for i, name in needed.items()}, lines, sample)
        except pandas.errors.ParserError as error:
            cause = str(error).strip().rpartition("error: ")[2]
            cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + start), cause)
            raise UnusableInput(
                f"{path} is not a table of {len(header)} columns: {cause}"
            ) from None


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _find_header(lines: list[str], path: Path) -> tuple[str, list[str], int]:
    """The delimiter, the header, and the index of the first line of data.

    The header is the last line that names a step column before the numbers begin: a title may name
    one too.
    """
    delimiter, header = "", []
    for number, line in enumerate(lines):
        for candidate in "\t;,|":
            cells = _split(line, candidate)
            if sum(map(bool, cells)) > 1 and columns.find(cells, columns.STEP):
                if not any(map(_is_number, cells)):
                    delimiter, header = candidate, cells
                break
        if header and any(map(_is_number, _split(line, delimiter))):
            return delimiter, header, number
    if not header:
        cause = "has no header row with a 'step' column" if "".join(lines).strip() else "is empty"
        raise UnusableInput(f"{path} {cause}")
    return delimiter, header, len(lines)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d[\d\s.,eE+-]*", cell))


def _distinct(header: list[str]) -> list[str]:
    """Numbers the repeats of a heading. W&B lets two runs have one name."""
    seen: collections.Counter[str] = collections.Counter()
    headings = []
    for heading in header:
        seen[heading] += 1
        run, dash, name = heading.rpartition(" - ")
        again = f"{run} ({seen[heading]}){dash}{name}" if dash else f"{name} ({seen[heading]})"
        headings.append(again if seen[heading] > 1 else heading)
    return headings
