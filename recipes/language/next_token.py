"""The loss of a language model, and text from it.

A model maps tokens (B, T) to logits (B, T, V), or to an output with `logits`, as those of
transformers do. One whose `forward` takes `targets` returns its mean loss when it is given them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@functools.lru_cache(64)
def _takes(forward: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(forward).parameters


def _logits(output: Any) -> Tensor:
    logits: Tensor = output if isinstance(output, Tensor) else output.logits
    return logits.float() if logits.dtype.itemsize < 4 else logits


def next_token_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The mean cross-entropy of predicting each token of `windows` (B, T + 1) but the first."""
    tokens, targets = windows[:, :-1], windows[:, 1:]
    if _takes(type(model).forward, "targets"):
        return cast(Tensor, model(tokens, targets=targets))
    no_cache = {"use_cache": False} if _takes(type(model).forward, "past_key_values") else {}
    if not hasattr(model, "reshard"):
        return _cross_entropy(model(tokens, **no_cache), targets)
    # FSDP hooks what a model returns, and logits with a hook have to be computed in full.
    with model.register_forward_hook(lambda *call: _cross_entropy(call[2], targets), prepend=True):
        return cast(Tensor, model(tokens, **no_cache))


def _cross_entropy(output: Any, targets: Tensor) -> Tensor:
    logits = _logits(output)
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.flatten())


class _Predictor:
    """The logits that follow a growing text, from the model's key-value cache if it has one."""

    def __init__(self, model: nn.Module, context: int) -> None:
        self._model, self._context = model, context
        self._cache: Any = None
        self._cached = 0

    def __call__(self, tokens: Tensor) -> Tensor:
        if not _takes(type(self._model).forward, "past_key_values"):
            return _logits(self._model(tokens[None, -self._context :]))[0, -1]
        new = tokens[-1:]
        if self._cache is None:
            new, self._cached = tokens[-self._context :], 0
        elif self._cached == self._context:  # Start again, with room to go on for a while.
            new, self._cache, self._cached = tokens[-self._context // 2 :], None, 0
        output = self._model(new[None], past_key_values=self._cache, use_cache=True)
        self._cache = getattr(output, "past_key_values", None)
        self._cached += len(new)
        return _logits(output)[0, -1]


@torch.no_grad()
def generate(
    model: Any,
    prompt: Tensor,
    length: int,
    temperature: float,
    seed: int,
    context: int | None = None,
    vocabulary: int | None = None,
) -> Tensor:
    """`length` tokens that continue `prompt` (T,). Models may have more logits than tokens."""
    generator = torch.Generator().manual_seed(seed)
    predict, tokens = _Predictor(model, context or model.context), prompt
    for _ in range(length):
        logits = predict(tokens)[:vocabulary].cpu().double()
        chances = ((logits - logits.max()) / temperature).softmax(0)
        drawn = torch.multinomial(chances, 1, generator=generator)
        tokens = torch.cat([tokens, drawn.to(tokens.device)])
    return tokens[len(prompt) :]
