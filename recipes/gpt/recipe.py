"""Trains the GPT to predict the next character of a text."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import MeanMetric
from torchmetrics.text import Perplexity

from fusezoo._atomic import replace_text
from fusezoo.recipes.data.windows import DataSettings, TextWindows
from fusezoo.recipes.errors import RecipeError, require
from fusezoo.recipes.gpt.model import GPT, Block, GPTSettings, generate, next_token_loss
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.settings import Config, read_section

_IGNORED = -100


@dataclass
class SampleSettings:
    length: int
    temperature: float

    def __post_init__(self) -> None:
        require(self.length >= 0, "sample.length", self.length, "0 or more")
        require(self.temperature > 0, "sample.temperature", self.temperature, "positive")


class LanguageModel(Recipe):
    sections = ("model", "data", "sample")
    # Where the text comes from may change, since its content is checked by its digest.
    resumable = (
        "model.dropout",
        "model.attention_dropout",
        "data.path",
        "data.encoding",
        "data.url",
        "data.sha256",
        "data.batch_size",
        "sample.*",
    )
    throughput_unit = "tokens/s"

    model: GPT

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        settings = read_section(GPTSettings, config, "model")
        data = read_section(DataSettings, config, "data")
        self._sample = read_section(SampleSettings, config, "sample")
        self._batch_size = data.batch_size
        self._windows = TextWindows(data, settings.context + 1)
        self.data_digest = self._windows.corpus.digest
        self.items_per_step = data.batch_size * settings.context

        block = Block
        if self.run_settings.layers == "fused":
            from fusezoo.recipes.gpt.fused import FusedBlock

            block = FusedBlock
        self.model = GPT(settings, len(self._windows.corpus.vocabulary), block)

    def check_split(self, parts: int) -> None:
        if self._batch_size % parts:
            raise RecipeError(
                f"data.batch_size={self._batch_size} must be a multiple of {parts}, "
                "the number of processes times trainer.accumulate_grad_batches"
            )

    def shard_units(self) -> list[nn.Module]:
        return list(self.model.blocks)

    def make_batch(self, step: int, part: int, parts: int) -> Tensor:
        starts = self._windows.training_starts(self.derive_seed("batch", step), self._batch_size)
        return self._windows.read(np.split(starts, parts)[part])

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = next_token_loss(self.model, batch)
        self.record(train_loss=loss)
        return loss

    def evaluate(self) -> dict[str, float]:
        # By default a NaN is dropped, and with "disable" the weights are.
        loss = MeanMetric(nan_strategy=math.nan).to(self.device)
        perplexity = Perplexity(ignore_index=_IGNORED).to(self.device)
        for metric in (loss, perplexity):  # Under bf16-true the default dtype is bfloat16 here.
            metric.set_dtype(torch.float32)
        trainer = self.trainer
        rows = self._batch_size // (trainer.world_size * trainer.accumulate_grad_batches)
        starts = self._windows.validation_starts
        mine = starts[trainer.global_rank :: trainer.world_size]
        # FSDP needs every process to run the model equally often, so some score a blank.
        for first in range(0, math.ceil(len(starts) / trainer.world_size), rows):
            chosen = mine[first : first + rows]
            windows = self._windows.read(chosen if len(chosen) else starts[:1]).to(self.device)
            logits, targets = self.model(windows[:, :-1]), windows[:, 1:]
            batch_loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
            loss.update(batch_loss, weight=len(chosen))
            perplexity.update(
                logits, targets if len(chosen) else torch.full_like(targets, _IGNORED)
            )
        return {"val_loss": float(loss.compute()), "val_perplexity": float(perplexity.compute())}

    def conclude(self, run_dir: Path) -> dict[str, Any]:
        corpus, sample = self._windows.corpus, self._sample
        prompt = self._windows.read(self._windows.validation_starts[:1])[0].to(self.device)
        seed = self.derive_seed("sample")
        tokens = generate(self.model, prompt, sample.length, sample.temperature, seed)
        text = "".join(corpus.vocabulary[token] for token in tokens.tolist())
        if self.trainer.is_global_zero:
            replace_text(run_dir / "sample.txt", text)
            if text:
                print(f"\n{text}\n")
        return {"characters": len(corpus), "vocabulary_size": len(corpus.vocabulary)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["vocabulary"] = self._windows.corpus.vocabulary
