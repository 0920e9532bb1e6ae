"""The fusion that the modules round an output layer carry. That layer keeps its exact class."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from fusezoo.layers._redirect import Replacement
from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._swap.embeddings import Embeddings
from fusezoo.layers._swap.fusion import Match, Method, Scope
from fusezoo.layers._swap.loss.compiling import compilable
from fusezoo.layers._swap.loss.find import OutputLayer
from fusezoo.layers._swap.loss.logits import defer, fused_cross_entropy
from fusezoo.ops._core import private
from fusezoo.ops._core.paths import use_kernel


@dataclass(frozen=True)
class Deferring(Scope):
    paths: tuple[str, ...]  # of output layers, from the module

    kind = "deferred"

    def stored(self) -> str:
        return " ".join((self.kind, *self.paths))

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Any]:
        names = list(inspect.signature(stock.forward).parameters)[1:]
        places = tuple(place for place, name in enumerate(names) if _names_targets(name))
        return {"_fusezoo_target_places": places, "forward": compilable(stock, forward)}

    def for_call(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Replacement, ...]:
        if not (torch.is_grad_enabled() or _has_targets(module, args, kwargs)):
            return ()  # generation and inference, which want their logits
        layers = [_deferrable(module, path) for path in self.paths]
        embeddings = Embeddings()
        linear = partial(_linear, [layer for layer in layers if layer is not None], embeddings)
        losses = (functional.linear, linear), (functional.cross_entropy, fused_cross_entropy)
        return *losses, *embeddings.replacements()


def _names_targets(name: str) -> bool:
    return "label" in name or "target" in name or name == "y"


def _has_targets(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = [args[place] for place in module._fusezoo_target_places if place < len(args)]
    given += [value for name, value in kwargs.items() if _names_targets(name)]
    return any(value is not None for value in given)


def obstacle(module: Any, path: str) -> str | None:
    """Why the logits of the layer at `path` cannot be deferred as things stand."""
    for name in path.split("."):
        module = getattr(module, name, None)
        if not isinstance(module, nn.Module):
            return "it is gone"
        if private.has_hooks(module):
            return f"{name} has a hook, which may read its output or free its weight"
    if parametrize.is_parametrized(module):
        return "its weight is computed at each call"
    weight = getattr(module, "weight", None)
    if type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point():  # type: ignore[union-attr]
        return "its weight is quantized or sharded"
    return None


def _deferrable(module: Any, path: str) -> Any:
    if not as_in_forward(obstacle(module, path) is None, module, path):
        return None
    for name in path.split("."):
        module = getattr(module, name)
    return module


def _linear(
    layers: list[Any],
    embeddings: Embeddings,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Any:
    for layer in layers:
        if weight is layer.weight and use_kernel(input, weight, bias):
            is_lent = private.is_managed_by_fsdp(layer) or not weight.is_leaf
            return defer(input, weight if is_lent else embeddings.tied(weight), bias, is_lent)
    return NotImplemented


def matches_for(model: nn.Module, layers: list[OutputLayer]) -> Iterator[tuple[nn.Module, Match]]:
    """Any module between a language model and its output layer may be the one that is called."""
    below: dict[str, dict[str, str]] = {}
    for outermost, name in layers:
        parts = name.split(".")
        for depth in range(len(outermost.split(".")) if outermost else 0, len(parts)):
            below.setdefault(".".join(parts[:depth]), {})[name] = ".".join(parts[depth:])
    for owner, paths in below.items():
        module = model.get_submodule(owner)
        if type(module).forward is not nn.Module.forward:
            names, relative = " and ".join(paths), tuple(paths.values())
            description = f"{names} + cross-entropy, in float32; logits are computed when read"
            notes = [note for path in relative for note in _notes(module, path)]
            yield module, Match((Deferring(relative),), "; ".join([description, *notes]), relative)


def _notes(module: nn.Module, path: str) -> Iterator[str]:
    if reason := obstacle(module, path):
        yield f"for now they are computed in full: {reason}"
    elif any(module.get_submodule(path).children()):
        yield "they are computed in full if its adapter adds to them"
