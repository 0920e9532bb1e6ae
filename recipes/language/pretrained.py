"""Causal language models of transformers, which is an optional extra."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fusezoo.recipes.data.tokenizers import Subwords, Tokenizer
from fusezoo.recipes.errors import RecipeError, naming, require

_USUAL_CONTEXT = 256


@contextmanager
def _loading(name: str) -> Iterator[str]:
    try:
        yield os.path.expanduser(str(name))
    except Exception as error:  # Of the hub, safetensors, pickle or transformers itself.
        reason = str(error).strip().partition("\n")[0]
        raise RecipeError(f"cannot load model.name={name} as a causal LM: {reason}") from error


def choose_context(context: Any, name: str, **options: Any) -> Any:
    """`model.context`, held to the limit in the config of the model."""
    with _loading(name) as source:
        config = AutoConfig.from_pretrained(source, **options).get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or 0
    if limit <= 0:
        return _USUAL_CONTEXT if context is None else context
    is_beyond = isinstance(context, int) and context > limit
    require(not is_beyond, "model.context", context, f"at most {limit} for {name}")
    return min(limit, _USUAL_CONTEXT) if context is None else context


def load(name: str, vocabulary: int, **options: Any) -> nn.Module:
    """In float32, which `trainer.precision` then changes. `options` go to `from_pretrained`."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with _loading(name) as source:
        model = AutoModelForCausalLM.from_pretrained(source, **{"dtype": torch.float32, **options})
    if vocabulary > (rows := len(model.get_input_embeddings().weight)):
        raise RecipeError(f"data.tokenizer has {vocabulary} tokens, and {name} only {rows}")
    assert isinstance(model, nn.Module)
    return model


def rebuild(architecture: str) -> nn.Module:
    """The model that a config in JSON describes, with weights yet to be loaded."""
    config = AutoConfig.for_model(**json.loads(architecture))
    model: nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model


def save(model: Any, tokenizer: Tokenizer, source: str, folder: Path, writes: bool) -> None:
    """A folder for `from_pretrained`. Every process must call this, to gather the shards."""
    whole: dict[int, Tensor] = {}  # By identity, so that tied weights stay tied.
    weights = model.state_dict(keep_vars=True)
    for tensor in weights.values():
        if id(tensor) not in whole:
            gathered = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            whole[id(tensor)] = gathered.detach().cpu()
    if not writes:
        return
    partial = folder.with_name(f"{folder.name}.partial")
    try:
        with naming(folder):
            state = {name: whole[id(tensor)] for name, tensor in weights.items()}
            model.save_pretrained(partial, state_dict=state)
            if isinstance(tokenizer, Subwords):
                _as_transformers(tokenizer, source).save_pretrained(partial)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _as_transformers(tokenizer: Subwords, source: str) -> Any:
    """A model's own tokenizer has more to it than training needs, such as its chat template."""
    path = os.path.expanduser(source)
    if source == "bpe" or os.path.isfile(path) or source.endswith(".json"):
        end = tokenizer.opening if tokenizer.opening.strip() else None
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend, eos_token=end
        )
    return AutoTokenizer.from_pretrained(path)
