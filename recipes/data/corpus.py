"""A text of any size as character tokens, in a fixed amount of memory."""

import array
import hashlib
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

_BLOCK = 2048
_IN_MEMORY_BYTES = 64 * 2**20


class Corpus:
    """Holds the text as UTF-8, on disk if it is large, with the offset of each block of it.

    An array of tokens would take two bytes a character as soon as there are 257 different ones.
    """

    def __init__(self, pieces: Iterable[str]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        self._length = 0
        seen = np.zeros(sys.maxunicode + 1, dtype=bool)
        digest = hashlib.sha256()
        for piece in _whole_blocks(pieces):
            self._length += len(piece)
            seen[_code_points(piece)] = True
            for start in range(0, len(piece), _BLOCK):
                block = piece[start : start + _BLOCK].encode()
                digest.update(block)
                self._offsets.append(self._offsets[-1] + self._file.write(block))
        self.digest = digest.hexdigest()
        self.vocabulary = "".join(map(chr, np.flatnonzero(seen)))
        self._token_of = np.cumsum(seen, dtype=np.int64) - 1

    def __len__(self) -> int:
        return self._length

    def tokens(self, starts: Sequence[int], length: int) -> NDArray[np.int64]:
        """One row of `length` indices into `vocabulary` for each start."""
        text = "".join(self.text(start, length) for start in starts)
        return self._token_of[_code_points(text)].reshape(len(starts), length)

    def text(self, start: int, length: int) -> str:
        first, skipped = divmod(start, _BLOCK)
        begin, end = self._offsets[first], self._offsets[(start + length - 1) // _BLOCK + 1]
        self._file.seek(begin)
        return self._file.read(end - begin).decode()[skipped : skipped + length]


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")


def _whole_blocks(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut only at multiples of the block size."""
    rest = ""
    for piece in pieces:
        rest += piece
        if cut := len(rest) - len(rest) % _BLOCK:
            yield rest[:cut]
            rest = rest[cut:]
    yield rest
