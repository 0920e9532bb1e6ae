"""Splits a text into a training and a validation part, and cuts windows of tokens from them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusezoo.recipes.data.corpus import Corpus
from fusezoo.recipes.data.decoding import read_text
from fusezoo.recipes.data.sources import download, python_reference
from fusezoo.recipes.errors import RecipeError, require
from fusezoo.recipes.settings import require_counts

Starts = NDArray[np.int64]


@dataclass
class DataSettings:
    path: str | None
    encoding: str | None
    url: str | None
    sha256: str | None
    batch_size: int
    val_fraction: float
    val_tokens: int

    def __post_init__(self) -> None:
        require_counts(self, "data", "batch_size", "val_tokens")
        require(
            0 < self.val_fraction < 1, "data.val_fraction", self.val_fraction, "between 0 and 1"
        )
        require(self.path != "", "data.path", self.path, "the name of a file, or null")


class TextWindows:
    def __init__(self, settings: DataSettings, length: int) -> None:
        self._length = length
        if settings.path is not None:
            name, pieces = settings.path, read_text(Path(settings.path), settings.encoding)
        elif settings.url is not None:
            path = download(settings.url, settings.sha256)
            name, pieces = settings.url, read_text(path, settings.encoding)
        else:
            name, pieces = "the Python language reference", iter([python_reference()])
        self.corpus = Corpus(pieces)

        size = len(self.corpus)
        if not self.corpus.vocabulary.strip():
            raise RecipeError(f"{name} is empty" + (" but for white space" if size else ""))
        self._training_size = int(size * (1 - settings.val_fraction))
        if min(self._training_size, size - self._training_size) < length:
            needed = length / min(settings.val_fraction, 1 - settings.val_fraction)
            raise RecipeError(
                f"{name} is too short: it has {size:,} characters, and model.context={length - 1} "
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
        return torch.from_numpy(self.corpus.tokens(starts.tolist(), self._length))
