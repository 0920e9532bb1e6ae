"""Reads a user's text file, however it was saved, or says why it cannot."""

import codecs
import gzip
import io
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

from fusezoo.recipes.errors import RecipeError

MAX_BYTES = 4 * 2**30

_PIECE_BYTES = 2**20
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_GZIP = b"\x1f\x8b"
_CONTAINERS = {
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"PK\x03\x04": "a zip archive or an Office document",
    b"%PDF-": "a PDF document",
}
# Without those that text does use: bell, backspace, tabs, line ends, form feed, DOS's end, escape.
_CONTROLS = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """The text in pieces, with `\\n` for every kind of line end and without byte-order marks."""
    path = path.expanduser()
    try:
        _check_file(path)
        with path.open("rb") as stored:
            file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP) else stored
            head = file.read(4096)
            file.seek(0)
            yield from _decode(path, file, _choose_encoding(path, head, encoding))
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise RecipeError(f"{path} is a damaged gzip file: {error}") from error
    except OSError as error:
        raise RecipeError(f"cannot read {path}: {error.strerror}") from error


def _check_file(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise RecipeError(f"{path} is a pipe or a device; data.path must name files")
    if status.st_size > MAX_BYTES:
        raise RecipeError(
            f"{path} is too large: {status.st_size:,} bytes, "
            f"and the limit is {MAX_BYTES // 2**30} GiB a file; split it"
        )


def _choose_encoding(path: Path, head: bytes, asked: str | None) -> str:
    for magic, kind in _CONTAINERS.items():
        if head.startswith(magic):
            raise RecipeError(f"{path} is a binary file, {kind}; extract the text first")
    if asked is not None:
        try:
            "".encode(asked)
        except LookupError:
            raise RecipeError(f"data.encoding={asked} is no text encoding of Python's") from None
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    encoding = asked or marked or _unmarked_encoding(head)
    start = head.decode(encoding, errors="replace")
    if len(_CONTROLS.findall(start)) > 1 + len(start) // 50:
        raise RecipeError(f"{path} is a binary file: it is full of control characters")
    return encoding


def _unmarked_encoding(head: bytes) -> str:
    """In UTF-16 and UTF-32, spaces and line ends have zero bytes, which UTF-8 text never has."""
    if b"\0" not in head:
        return "utf-8"

    def spaces(encoding: str) -> int:
        text = head.decode(encoding, errors="replace")
        return 0 if "\0" in text else text.count(" ") + text.count("\n")

    best = max((name for _, name in _MARKS), key=spaces)
    return best if spaces(best) >= max(1, head.count(b" ") // 4) else "utf-8"


def _decode(path: Path, file: io.BufferedIOBase, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    while True:
        raw = file.read(_PIECE_BYTES)
        try:
            # Files joined with `cat` have a byte-order mark at each seam.
            text = decoder.decode(raw, final=not raw).replace("\ufeff", "")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, errors="replace").count("\n")
            raise RecipeError(
                f"cannot decode {path} as {encoding.upper()}: byte "
                f"0x{error.object[error.start]:02x} on line {line} ({error.reason}); "
                "save it as UTF-8, or name its encoding, such as data.encoding=cp1252"
            ) from None
        except UnicodeError as error:
            raise RecipeError(f"cannot decode {path} as {encoding.upper()}: {error}") from None
        text = line_ends.decode(text, final=not raw)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise RecipeError(f"{path} is a binary file: it has a NUL byte on line {line}")
        line += text.count("\n")
        yield text
        if not raw:
            return
