"""Training batches that follow from the step, so that a checkpoint needs no loader's state."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import IterableDataset

from fusezoo.recipes.errors import RecipeError


class Share(NamedTuple):
    """Part `part` of `parts` (processes times accumulation) of the batch of `step`, from 1."""

    step: int
    part: int
    parts: int


def derive_seed(seed: int, *purpose: object) -> int:
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:7], "little")


def batch_indices(trainer: Trainer) -> Iterator[int]:
    """Lightning's `batch_idx` of each batch to come. A run is one epoch without an end."""
    return itertools.count(trainer.global_step * trainer.accumulate_grad_batches)


def share_of(trainer: Trainer, batch_idx: int) -> Share:
    steps_done, micro_batch = divmod(batch_idx, trainer.accumulate_grad_batches)
    part = micro_batch * trainer.world_size + trainer.global_rank
    return Share(steps_done + 1, part, trainer.accumulate_grad_batches * trainer.world_size)


class StepData(LightningDataModule):
    """Data that can make the batch of any step."""

    def batch(self, step: int, part: int, parts: int) -> Any:
        raise NotImplementedError

    def train_dataloader(self) -> Iterator[Any]:
        trainer = self.trainer
        assert trainer is not None
        return (self.batch(*share_of(trainer, index)) for index in batch_indices(trainer))


def replayed(loader: Iterable[Any], trainer: Trainer, seed: int) -> Iterator[Any]:
    """An ordinary loader's batches, epoch after epoch, from where the run stands.

    The processes take turns. An iterator is taken to know its place already.
    """
    if isinstance(loader, Iterator):
        return loader
    done = next(batch_indices(trainer)) * trainer.world_size
    dataset = getattr(loader, "dataset", None)
    is_counted = isinstance(loader, Sized) and not isinstance(dataset, IterableDataset)
    size = len(loader) if is_counted and isinstance(loader, Sized) else 0
    first_epoch, skipped = divmod(done, size) if size else (0, done)
    batches = _epochs(loader, first_epoch, seed)
    return itertools.islice(batches, skipped + trainer.global_rank, None, trainer.world_size)


def _epochs(loader: Iterable[Any], first: int, seed: int) -> Iterator[Any]:
    """Shuffling and random transforms draw from torch's generator, which the model uses too."""
    for epoch in itertools.count(first):
        count = 0
        torch.default_generator.manual_seed(derive_seed(seed, "data", epoch, count))
        for count, batch in enumerate(loader, 1):
            yield batch
            torch.default_generator.manual_seed(derive_seed(seed, "data", epoch, count))
        if not count:
            raise RecipeError("the training data has no batches")
