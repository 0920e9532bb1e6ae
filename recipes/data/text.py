"""The LightningDataModule of the language models."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fusezoo.recipes.batches import StepData, derive_seed
from fusezoo.recipes.data.tokenizers import Subwords
from fusezoo.recipes.data.windows import DataSettings, TextWindows
from fusezoo.recipes.settings import read_section


class Filler(NamedTuple):
    """A validation batch that counts for nothing: FSDP needs each process to run equally often."""

    windows: Tensor


class TextData(StepData):
    """Batches (B, context + 1) of tokens, drawn at random from a text.

    It reads the text when it is built and not in `setup`, since the model needs its vocabulary.

    Args:
        context: The number of tokens that the model sees.
        seed: Decides the batches.
        stored_tokenizer: That of a run to continue, in place of the one that the settings name.
        settings: The keys of `DataSettings`.
    """

    def __init__(
        self, context: int, seed: int, stored_tokenizer: Subwords | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self.settings = read_section(DataSettings, {"data": settings}, "data")
        self.windows = TextWindows(self.settings, context + 1, stored_tokenizer)
        self.tokenizer = self.windows.tokenizer
        self._seed = seed

    def batch(self, step: int, part: int, parts: int) -> Tensor:
        seed = derive_seed(self._seed, "batch", step)
        starts = self.windows.training_starts(seed, self.settings.batch_size)
        return self.windows.read(np.split(starts, parts)[part])

    def val_dataloader(self) -> "ValidationBatches":
        trainer = self.trainer
        assert trainer is not None
        rows = self.settings.batch_size // (trainer.world_size * trainer.accumulate_grad_batches)
        return ValidationBatches(self.windows, rows, trainer.global_rank, trainer.world_size)


class ValidationBatches:
    """One process's share. A DistributedSampler would score some windows twice."""

    def __init__(self, windows: TextWindows, rows: int, rank: int, processes: int) -> None:
        self._windows, self._rows = windows, rows
        self._starts = windows.validation_starts[rank::processes]
        self._firsts = range(0, math.ceil(len(windows.validation_starts) / processes), rows)

    def __len__(self) -> int:
        return len(self._firsts)

    def __iter__(self) -> Iterator[Tensor | Filler]:
        for first in self._firsts:
            starts = self._starts[first : first + self._rows]
            if len(starts):
                yield self._windows.read(starts)
            else:
                yield Filler(self._windows.read(self._windows.validation_starts[:1]))
