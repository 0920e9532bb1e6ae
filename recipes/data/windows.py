"""Splits a text into a training and a validation part, and cuts windows of tokens from them."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusezoo.recipes.data.corpus import Corpus
from fusezoo.recipes.data.decoding import read_text
from fusezoo.recipes.data.documents import find_files, read_documents
from fusezoo.recipes.data.sources import download, python_reference
from fusezoo.recipes.data.token_file import BOUNDARY, TokenFile, training_sample
from fusezoo.recipes.data.tokenizers import (
    BLANK_LINE,
    Characters,
    Subwords,
    Tokenizer,
    load_tokenizer,
    train_bpe,
)
from fusezoo.recipes.errors import RecipeError, naming, require
from fusezoo.recipes.settings import require_counts

Starts = NDArray[np.int64]


@dataclass
class DataSettings:
    """A new field's default must read the data as it was read, since older configs lack it."""

    path: Any
    encoding: str | None
    url: str | None
    sha256: str | None
    batch_size: int
    val_fraction: float
    val_tokens: int
    field: str | None = None
    tokenizer: str = "char"
    vocab_size: int = 4096

    def __post_init__(self) -> None:
        require_counts(self, "data", "batch_size", "val_tokens")
        require(
            0 < self.val_fraction < 1, "data.val_fraction", self.val_fraction, "between 0 and 1"
        )
        is_named = self.path is None or (self.paths and all(self.paths))
        require(
            is_named, "data.path", self.path, "a file, folder, pattern or list of them, or null"
        )
        if self.tokenizer == "bpe":
            expected = "from 257 (each byte, and the end of a document) to 2**24"
            require(257 <= self.vocab_size <= 2**24, "data.vocab_size", self.vocab_size, expected)

    @property
    def paths(self) -> list[str]:
        return list(map(str, self.path if isinstance(self.path, list) else [self.path]))


def _open_text(settings: DataSettings) -> tuple[str, Iterator[str]]:
    """Its name for messages, and its pieces."""
    if settings.path is not None:
        separator = BLANK_LINE if settings.tokenizer == "char" else BOUNDARY
        files = find_files(settings.paths)
        pieces = read_documents(files, settings.field, settings.encoding, separator)
        return ", ".join(settings.paths), pieces
    if settings.url is not None:
        return settings.url, read_text(download(settings.url, settings.sha256), settings.encoding)
    return "the Python language reference", iter([python_reference()])


class TextWindows:
    tokenizer: Tokenizer
    _tokens: Corpus | TokenFile

    def __init__(
        self, settings: DataSettings, length: int, subwords: Subwords | None = None
    ) -> None:
        self._length = length
        if subwords is None and settings.tokenizer not in ("char", "bpe"):
            subwords = load_tokenizer(settings.tokenizer)  # First, since the text may be long.
        name, pieces = _open_text(settings)
        with naming(tempfile.gettempdir()):
            self.corpus = corpus = Corpus(pieces)
            if not corpus.vocabulary.replace(BOUNDARY, "").strip():
                raise RecipeError(f"{name} is empty" + (" but for white space" if corpus else ""))
            split = int(len(corpus) * (1 - settings.val_fraction))
            if settings.tokenizer == "char":
                self.tokenizer, self._tokens = Characters(corpus.vocabulary), corpus
                self._training_size = split
            else:
                sample = training_sample(corpus, split)
                self.tokenizer = subwords or train_bpe(sample, settings.vocab_size)
                self._tokens = TokenFile(self.tokenizer)
                self._tokens.extend(corpus, 0, split)
                self._training_size = len(self._tokens)
                self._tokens.extend(corpus, split, len(corpus))

        self.token_count = size = len(self._tokens)
        if min(self._training_size, size - self._training_size) < length:
            unit = "characters" if settings.tokenizer == "char" else "tokens"
            needed = length / min(settings.val_fraction, 1 - settings.val_fraction)
            raise RecipeError(
                f"{name} is too short: it has {size:,} {unit}, and model.context={length - 1} "
                f"with data.val_fraction={settings.val_fraction} needs about {needed:,.0f}"
            )

        # Neighbours share one token, so that each is predicted once.
        available = (size - self._training_size - 1) // (length - 1)
        count = min(available, max(1, settings.val_tokens // (length - 1)))
        chosen = np.arange(count) * available // count
        self.validation_starts: Starts = self._training_size + chosen * (length - 1)

    def training_starts(self, seed: int, count: int) -> Starts:
        # NumPy keeps a bit generator's raw stream the same in every version, but not `integers`.
        raw = np.random.PCG64(seed).random_raw(count)
        return (raw % np.uint64(self._training_size - self._length + 1)).astype(np.int64)

    def read(self, starts: Starts) -> Tensor:
        return torch.from_numpy(self._tokens.tokens(starts.tolist(), self._length))
