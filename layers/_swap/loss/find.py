"""Finds the output layer of a language model."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusezoo.layers._redirect import redirected

if TYPE_CHECKING:
    from fusezoo.layers._swap.check import Example

# How many times the outputs of any other layer an output layer has, if nothing else tells.
_BY_FAR = 2
# With fewer, a wide last layer is not taken for a vocabulary unless loss=True says so.
_MANY_CLASSES = 1000


class OutputLayer(NamedTuple):
    model: str  # the name of the outermost module that has to take part
    name: str  # of the module that has the weight


def output_layers(model: nn.Module, example: "Example | None") -> list[OutputLayer]:
    """One for each language model that `model` is or holds."""
    return _declared(model) or (_observed(example) if example else []) or _guessed(model, 0)


def advice(model: nn.Module) -> Iterator[str]:
    """For a swap without `loss=True`."""
    for layer in (_declared(model) or _guessed(model, _MANY_CLASSES))[:1]:
        classes, features = _shape(model.get_submodule(layer.name))
        if classes > features:
            yield (
                f"swap(model, loss=True) would fuse {layer.name} with its cross-entropy, and never "
                f"hold its {classes:,} logits a token."
            )


def _shape(module: Any) -> tuple[int, int]:
    """That of a linear layer's weight, which is not read: it may be computed, or sharded."""
    return getattr(module, "out_features", 0), getattr(module, "in_features", 0)


def _declared(model: nn.Module) -> list[OutputLayer]:
    """By transformers' convention. A wrapper passes the question on, so the innermost counts."""
    found: dict[nn.Module, OutputLayer] = {}
    for name, module in model.named_modules():
        with suppress(Exception):  # the model's own code, which need not have an answer
            layer = module.get_output_embeddings()
            (path,) = [p for p, inner in module.named_modules(prefix=name) if inner is layer]
            if path != name and hasattr(layer, "weight"):
                found[layer] = OutputLayer(name, path)
    return list(found.values())


def _observed(example: "Example") -> list[OutputLayer]:
    """Before each cross-entropy, the last linear layer with an output for each of its classes."""
    latest: dict[int, Tensor] = {}
    weights: list[Tensor] = []

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        latest[weight.shape[0]] = weight
        return NotImplemented

    def cross_entropy(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (classes := input.shape[min(1, input.dim() - 1)]) in latest:
            weights.append(latest[classes])
        return NotImplemented

    watchers = (functional.linear, linear), (functional.cross_entropy, cross_entropy)
    # The check that follows says why a model fails on its example.
    with example.isolated(), torch.compiler.set_stance("force_eager"), suppress(Exception):
        redirected(watchers, example.outputs)
    names = []
    for weight in weights:
        holders = [
            (isinstance(module, nn.Linear), name)
            for name, module in example.model.named_modules()
            if name and dict(module.named_parameters(recurse=False)).get("weight") is weight
        ]
        names += [max(holders)[1]] if holders else []
    return [OutputLayer("", name) for name in dict.fromkeys(names)]


def _guessed(model: nn.Module, fewest: int) -> list[OutputLayer]:
    """A layer with an output for each token of the largest embedding, or with by far the most."""
    linears = {n: m for n, m in model.named_modules() if n and isinstance(m, nn.Linear)}
    tokens = max(
        (m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)), default=0
    )
    names = [name for name, layer in linears.items() if layer.out_features == tokens]
    if names:
        return [OutputLayer("", names[-1])]
    ranked = sorted(linears, key=lambda name: -linears[name].out_features)
    sizes = [linears[name].out_features for name in ranked] + [0]
    if not ranked or sizes[0] < max(_BY_FAR * sizes[1], fewest):
        return []
    is_last = ranked[0] == list(linears)[-1]
    return [OutputLayer("", ranked[0])] if is_last or not fewest else []
