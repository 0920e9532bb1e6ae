"""The documents that `data.path` names: each text file, and each record of a JSONL file."""

import glob
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fusezoo.recipes.data.decoding import read_text
from fusezoo.recipes.errors import RecipeError

_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")


def find_files(names: Sequence[str]) -> list[Path]:
    """Files, folders and patterns in the order given, and the files of each sorted by path."""
    files: list[Path] = []
    for name in map(os.path.expanduser, names):
        is_pattern = glob.escape(name) != name and not os.path.lexists(name)
        paths = sorted(map(Path, glob.glob(name, recursive=True))) if is_pattern else [Path(name)]
        # `**` matches a folder and also what is in it.
        found = dict.fromkeys(file for path in paths for file in _files_in(path))
        if not found:
            problem = "matches no file" if is_pattern else "is a folder with no files"
            raise RecipeError(f"data.path: {name} {problem}")
        files += found
    return files


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif not (path / "launch.json").exists():  # A run may be kept beside its data.
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from _files_in(entry)


def read_documents(
    files: Iterable[Path], field: str | None, encoding: str | None, separator: str
) -> Iterator[str]:
    """One text in pieces, with `separator` between the documents that are not empty."""
    between = ""
    for path in files:
        text = read_text(path, encoding)
        name = path.name.lower().removesuffix(".gz")
        documents: Iterable[Iterable[str]] = [text]
        if field is not None and name.endswith(_RECORD_SUFFIXES):
            documents = ([record] for record in _records(path, text, field))
        for document in documents:
            before = between
            for piece in filter(None, document):
                yield before + piece
                before, between = "", separator


def _records(path: Path, text: Iterable[str], field: str) -> Iterator[str]:
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            try:
                yield _text_of(line, field)
            except (ValueError, RecursionError) as error:
                raise RecipeError(f"{path}, line {number}: {error}") from None


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for piece in pieces:
        *lines, rest = piece.split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
        yield from lines
        unfinished.append(rest)
    yield "".join(unfinished)


def _text_of(line: str, field: str) -> str:
    """As `read_text` would give it from a file of its own."""
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"{problem}; JSONL has one whole JSON object on each line") from None
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object on each line, got {line.strip()[:40]}")
    if field not in record:
        raise ValueError(f"no field {field!r}; set data.field to one of {list(record)[:10]}")
    text = record[field]
    if not isinstance(text, str):
        raise ValueError(f"the field {field!r} must be a string, got {json.dumps(text)[:40]}")
    if "\0" in text:
        raise ValueError(f"the field {field!r} holds a NUL character")
    text.encode()  # Refuses half of a surrogate pair.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
