"""Trains a model to predict the next token of a text."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

from fusezoo._atomic import replace_text
from fusezoo.layers import swap
from fusezoo.recipes.building import Factory
from fusezoo.recipes.data.text import Filler, TextData
from fusezoo.recipes.data.tokenizers import Subwords, Tokenizer, stored_tokenizer
from fusezoo.recipes.errors import RecipeError, require
from fusezoo.recipes.language.next_token import generate, next_token_loss
from fusezoo.recipes.recipe import Recipe, evaluating, exactly, uncompiled
from fusezoo.recipes.run.checkpoint import read_checkpoint
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.settings import Config, read_section

_PRETRAINED = "fusezoo.recipes.language.pretrained.load"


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
        "model.*dropout",
        "model.attention_masks",
        "data.path",
        "data.field",
        "data.encoding",
        "data.url",
        "data.sha256",
        "data.batch_size",
        "sample.*",
    )
    throughput_unit = "tokens/s"
    default_model: ClassVar[str | None] = None
    """The `_target_` for a config that names none."""

    datamodule: TextData

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._sample = read_section(SampleSettings, config, "sample")
        make_model, self._context = self.model_factory(config)
        make_data = Factory("data", config.get("data"), TextData, f"{TextData.__module__}.TextData")
        self.datamodule = make_data(
            context=self._context, seed=self.run_settings.seed, stored_tokenizer=self._stored()
        )
        self.data_digest = self.datamodule.windows.corpus.digest
        self.items_per_step = self.datamodule.settings.batch_size * self._context

        fused = self.run_settings.layers == "fused"
        self.model = build_model(make_model, self._context, self.datamodule.tokenizer, fused)
        self._check_pretrained()
        swaps = fused and not make_model.takes("fused")
        self._swap_report = swap(self.model, loss=True) if swaps else None
        buffers = self.model.named_buffers()
        self._frequencies = {name: table for name, table in buffers if name.endswith("inv_freq")}
        # By default a NaN is dropped, and with "disable" the weights are.
        self._val_loss = MeanMetric(nan_strategy=math.nan)

    @classmethod
    def model_factory(cls, config: Config) -> tuple[Factory[nn.Module], int]:
        """What builds the model, and `model.context`, which the task needs in any case."""
        section = config.get("model")
        require(isinstance(section, dict), "model", section, "a group of settings")
        section = dict(config["model"])
        context = section.pop("context", None)
        factory = Factory("model", section, nn.Module, cls.default_model)
        if section.pop("_target_", None) == _PRETRAINED:
            from fusezoo.recipes.language.pretrained import choose_context

            context = choose_context(context, section.pop("name", None), **section)
        require(type(context) is int and context >= 1, "model.context", context, "at least 1")
        return factory, context

    def _stored(self) -> Subwords | None:
        """A run keeps its tokenizer, whatever has become of the file or the hub's copy."""
        path = RunFolder(self.run_settings.run_dir).checkpoint
        by_character = self.config["data"].get("tokenizer", "char") == "char"
        if by_character or not (self.run_settings.resume and path.exists()):
            return None
        tokenizer = stored_tokenizer(read_checkpoint(path))
        return tokenizer if isinstance(tokenizer, Subwords) else None

    def _check_pretrained(self) -> None:
        source = getattr(self.model, "name_or_path", "")
        tokenizer = self.datamodule.settings.tokenizer
        if not source:
            return
        if tokenizer in ("char", "bpe"):
            raise RecipeError(f"{source} needs its own tokenizer, not data.tokenizer={tokenizer}")
        exported = RunFolder(self.run_settings.run_dir).pretrained
        if Path(source).resolve() == exported.resolve():
            raise RecipeError(f"this run would replace its own model, {source}; use a new run_dir")

    def check_split(self, parts: int) -> None:
        if (batch_size := self.datamodule.settings.batch_size) % parts:
            raise RecipeError(
                f"data.batch_size={batch_size} must be a multiple of {parts}, "
                "the number of processes times trainer.accumulate_grad_batches"
            )

    def shard_units(self) -> list[nn.Module]:
        return list(_blocks(self.model))

    def on_fit_start(self) -> None:
        # bf16-true has cast them with the weights. Rounded rotary frequencies are other positions
        # than a pretrained model knows, so `from_pretrained` leaves them in float32 too.
        for name, table in self._frequencies.items():
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, table.to(self.device))
        if self._swap_report is not None and self.trainer.is_global_zero:
            print(self._swap_report)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = next_token_loss(self.model, batch)
        self.record(train_loss=loss)
        return loss

    def on_validation_epoch_start(self) -> None:
        self._val_loss.set_dtype(torch.float32).reset()  # bf16-true has cast it with the model.

    def validation_step(self, batch: Tensor | Filler, batch_idx: int) -> None:
        if not self._has_own_evaluate():
            self._score(batch)

    def on_validation_epoch_end(self) -> None:
        # Not the metric itself: under bf16-true, `self.log` would make it round its inputs.
        with evaluating(self):
            results = self.evaluate() if self._has_own_evaluate() else self._results()
        self.log_dict(exactly(results))

    def evaluate(self) -> dict[str, float]:
        """The same validation in one call, for a subclass to build on."""
        self.on_validation_epoch_start()
        for batch in self.datamodule.val_dataloader():
            self._score(self.transfer_batch_to_device(batch, self.device, 0))
        return self._results()

    def _results(self) -> dict[str, float]:
        loss = self._val_loss.compute()
        return {"val_loss": float(loss), "val_perplexity": float(loss.exp())}

    def _has_own_evaluate(self) -> bool:
        return type(self).evaluate is not LanguageModel.evaluate

    def _score(self, batch: Tensor | Filler) -> None:
        windows, weight = (batch.windows, 0) if isinstance(batch, Filler) else (batch, len(batch))
        with uncompiled(self):
            self._val_loss.update(next_token_loss(self.model, windows), weight=weight)

    def conclude(self, run_dir: Path) -> dict[str, Any]:
        windows, tokenizer = self.datamodule.windows, self.datamodule.tokenizer
        if hasattr(self.model, "save_pretrained"):
            from fusezoo.recipes.language.pretrained import save

            source, folder = self.datamodule.settings.tokenizer, RunFolder(run_dir).pretrained
            save(self.model, tokenizer, source, folder, self.trainer.is_global_zero)
        prompt = windows.read(windows.validation_starts[:1])[0].to(self.device)
        seed = self.derive_seed("sample")
        text = continuation(self.model, tokenizer, prompt, self._context, self._sample, seed)
        if self.trainer.is_global_zero:
            replace_text(run_dir / "sample.txt", text)
            if isinstance(tokenizer, Subwords):
                replace_text(run_dir / "tokenizer.json", tokenizer.backend.to_str())
            if text:
                print(f"\n{text}\n")
        return {
            "characters": len(windows.corpus),
            "tokens": windows.token_count,
            "vocabulary_size": tokenizer.size,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint |= self.datamodule.tokenizer.state() | {"context": self._context}
        if hasattr(self.model, "save_pretrained"):  # So that sampling needs no download.
            model: Any = self.model
            checkpoint["architecture"] = model.config.to_json_string(use_diff=False)


def build_model(
    factory: Factory[nn.Module], context: int, tokenizer: Tokenizer, fused: bool
) -> nn.Module:
    size = tokenizer.size
    return factory(context=context, vocabulary=size, vocab_size=size, fused=fused).train()


def continuation(
    model: nn.Module,
    tokenizer: Tokenizer,
    prompt: Tensor,
    context: int,
    sample: SampleSettings,
    seed: int,
) -> str:
    drawn = generate(
        model, prompt, sample.length, sample.temperature, seed, context, tokenizer.size
    )
    # Together, since a tokenizer may drop the space before its first word.
    start, whole = (tokenizer.decode(t.tolist()) for t in (prompt, torch.cat([prompt, drawn])))
    return whole[len(start) :] if whole.startswith(start) else tokenizer.decode(drawn.tolist())


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists, where a transformer keeps its layers."""
    for child in module.children():
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and is_callable:
            yield child
        else:
            yield from _blocks(child)
