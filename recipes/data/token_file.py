"""A text of any size as subword tokens, in a fixed amount of memory."""

import itertools
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fusezoo.recipes.data.corpus import Corpus
from fusezoo.recipes.data.tokenizers import Subwords

BOUNDARY = "\0"
"""Stands between documents until the tokenizer is known. No text has it."""

_CHUNK = 2**14
_CHUNKS_AT_ONCE = 32
_SAMPLE_CHARACTERS = 2**24
_WHOLE_WORDS = re.compile(r".*\S(?= \S)", re.DOTALL)


def _chunks(corpus: Corpus, begin: int, end: int) -> Iterator[str]:
    """Cut before a space where there is one, since tokenizers cut there too."""
    while begin < end:
        text = corpus.text(begin, min(_CHUNK, end - begin))
        if begin + len(text) < end and (words := _WHOLE_WORDS.match(text)):
            text = words[0]
        yield text
        begin += len(text)


def training_sample(corpus: Corpus, end: int) -> Iterator[str]:
    """The text before `end`, or of a large one an even sample: BPE keeps every word in memory."""
    every = -(-end // _SAMPLE_CHARACTERS) or 1
    for chunk in itertools.islice(_chunks(corpus, 0, end), 0, None, every):
        yield from chunk.split(BOUNDARY)


class TokenFile:
    def __init__(self, tokenizer: Subwords) -> None:
        self._tokenizer = tokenizer
        self._dtype = np.min_scalar_type(tokenizer.size - 1)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def extend(self, corpus: Corpus, begin: int, end: int) -> None:
        opening = self._tokenizer.opening
        texts = (chunk.replace(BOUNDARY, opening) for chunk in _chunks(corpus, begin, end))
        while batch := list(itertools.islice(texts, _CHUNKS_AT_ONCE)):
            for tokens in self._tokenizer.encode_all(batch):
                self._file.write(np.array(tokens, self._dtype).tobytes())
                self._length += len(tokens)
        self._file.flush()

    def tokens(self, starts: Sequence[int], length: int) -> NDArray[np.int64]:
        """One row of `length` tokens for each start."""
        rows = []
        for start in starts:
            self._file.seek(start * self._dtype.itemsize)
            rows.append(self._file.read(length * self._dtype.itemsize))
        return np.frombuffer(b"".join(rows), self._dtype).astype(np.int64).reshape(-1, length)
