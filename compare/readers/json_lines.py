"""Reads JSON lines: an object a row, such as `{"step": 1, "train": {"loss": 2.5}}`."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers.log import Log, open_text
from fusezoo.compare.readers.table import Block, read_table

# Numbers stay text, as in a CSV file.
DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_ROWS_IN_A_BLOCK = 20_000


def read_json_lines(path: Path, metric: str | None = None) -> list[Log]:
    return read_records(path, _records(path), metric)


def read_records(path: Path, records: Iterable[tuple[int, Any]], metric: str | None) -> list[Log]:
    """`records` are from `DECODER`, each with its line number."""
    return read_table(path, _blocks(path, iter(records)), metric)


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                yield number, DECODER.decode(line)
            except (ValueError, RecursionError):
                is_torn = number > 1 and not line.endswith("\n")
                if not is_torn:
                    raise UnusableInput(
                        f"{path}, line {number} is not JSON: {line.strip()[:60]!r}"
                    ) from None


def _blocks(path: Path, records: Iterator[tuple[int, Any]]) -> Iterator[Block]:
    while batch := list(itertools.islice(records, _ROWS_IN_A_BLOCK)):
        lines, rows = zip(*batch, strict=True)
        for line, row in batch:
            if not isinstance(row, dict):
                raise UnusableInput(f"{path}, line {line}: expected an object with a step")
        yield Block(dict(_columns(rows)), np.array(lines))


def _columns(rows: Iterable[dict[str, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key in dict.fromkeys(itertools.chain.from_iterable(rows)):
        values = [row.get(key) for row in rows]
        kinds = set(map(type, values))
        if dict in kinds:
            yield from _columns([v if type(v) is dict else {} for v in values], f"{prefix}{key}/")
        if kinds != {str}:
            values = [value if type(value) is str else "" for value in values]
        yield prefix + key, np.array(values, object)
