"""The texts that need no file from the user."""

import hashlib
import http.client
import os
import re
import urllib.request
from pathlib import Path

import filelock

from fusezoo._atomic import replacing
from fusezoo.recipes.data.decoding import MAX_BYTES
from fusezoo.recipes.errors import RecipeError, require

_TIMEOUT_SECONDS = 20
_PIECE_BYTES = 2**20


def python_reference() -> str:
    """The language reference behind `help()`. Its topics overlap, and repeats would leak from
    the training part into the validation part, so each paragraph is kept once."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise RecipeError("this Python has no pydoc_data; give a text: data.path=FILE") from None
    paragraphs = (text.strip("\n") for topic in topics.values() for text in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def download(url: str, sha256: str | None) -> Path:
    """The cached copy of `url`, fetched if there is none with that checksum."""
    sha256 = str(sha256).lower()
    require(re.fullmatch("[0-9a-f]{64}", sha256), "data.sha256", sha256, "data.url's checksum")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusezoo")
    path = cache / f"{sha256}.txt"
    if path.is_file() and _checksum(path) == sha256:
        return path
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / "download.lock"):
        if not path.is_file() or _checksum(path) != sha256:  # Another process may have been first.
            try:
                _fetch(url, sha256, path)
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise RecipeError(
                    f"cannot download {url} ({getattr(error, 'reason', error)}); fetch it "
                    "elsewhere and pass data.path=FILE, or use the built-in text with data=pydoc"
                ) from error
    return path


def _fetch(url: str, sha256: str, path: Path) -> None:
    digest = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, replacing(path) as file:
        while file.tell() <= MAX_BYTES and (piece := response.read(_PIECE_BYTES)):
            digest.update(piece)
            file.write(piece)
        if digest.hexdigest() != sha256:
            raise ValueError(f"its sha256 is {digest.hexdigest()}, expected {sha256}")


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
