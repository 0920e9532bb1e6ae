"""The model and tokenizer of a run, from its checkpoint alone."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusezoo.recipes.data.tokenizers import stored_tokenizer
from fusezoo.recipes.errors import RecipeError, one_line
from fusezoo.recipes.language.task import LanguageModel, SampleSettings, build_model, continuation
from fusezoo.recipes.optimization import load_class
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run.checkpoint import read_checkpoint
from fusezoo.recipes.run.folder import RunFolder

_USUAL_SAMPLE: dict[str, Any] = {"length": 300, "temperature": 0.8}


class TrainedModel:
    """On the CPU, on stock layers."""

    def __init__(self, run: Path) -> None:
        checkpoint = read_checkpoint(_find_checkpoint(run))
        self._config = checkpoint["hyper_parameters"]["config"]
        tokenizer = stored_tokenizer(checkpoint)
        self._context = checkpoint.get("context") or self._config.get("model", {}).get("context")
        if tokenizer is None or self._context is None:
            raise RecipeError(f"{run} is no language model's run: it has {self._config['recipe']}")
        self._tokenizer = tokenizer
        self._model = self._build(checkpoint).eval()
        saved = checkpoint["state_dict"].items()
        weights = {key.removeprefix("model."): t for key, t in saved if key.startswith("model.")}
        try:
            self._model.load_state_dict(weights)
        except RuntimeError as error:
            raise RecipeError(f"the model of {run} has changed: {one_line(error)}") from error

    def _build(self, checkpoint: dict[str, Any]) -> nn.Module:
        if "architecture" in checkpoint:
            try:
                from fusezoo.recipes.language.pretrained import rebuild
            except ModuleNotFoundError as error:
                raise RecipeError(f"this run needs a package: pip install {error.name}") from error
            return rebuild(checkpoint["architecture"])
        kind = load_class("recipe", self._config["recipe"], Recipe)
        if kind.__init__ is LanguageModel.__init__:
            factory, context = kind.model_factory(self._config)
            return build_model(factory, context, self._tokenizer, fused=False)
        model: nn.Module = kind(self._config).model  # Only its constructor knows its model.
        return model

    def continue_text(
        self, prompt: str, length: int | None, temperature: float | None, seed: int
    ) -> str:
        stored = _USUAL_SAMPLE | self._config.get("sample", {})
        settings = SampleSettings(
            stored["length"] if length is None else length,
            stored["temperature"] if temperature is None else temperature or sys.float_info.min,
        )
        tokenizer = self._tokenizer
        tokens = torch.tensor(
            tokenizer.encode(prompt) or tokenizer.encode(tokenizer.opening) or [0]
        )
        return continuation(self._model, tokenizer, tokens, self._context, settings, seed)


def _find_checkpoint(run: Path) -> Path:
    folder = RunFolder(run)
    if folder.path.is_file():
        return folder.path
    if folder.checkpoint.is_file():
        return folder.checkpoint
    if folder.holds_run():
        raise RecipeError(f"the run in {run} has no checkpoint")
    runs = sorted(str(path.parent) for path in folder.path.glob("*/launch.json"))
    hint = f"; choose one of {', '.join(runs)}" if runs else ""
    raise RecipeError(f"{run} is not the folder of one run{hint}")
