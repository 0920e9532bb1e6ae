"""Blocks that are a straight line of child calls, whatever their class and the children's names.

These are the halves of a BERT-family layer, and the MLPs of GPT-2, ViT and many others.
"""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

from torch import nn

from fusezoo.layers._swap import joins
from fusezoo.layers._swap.dataflow import Symbol, require_only_child_calls, trace, unknown_version
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.retype import Match, class_of

RESIDUAL_NORM = "bias + dropout + residual + norm"
BIAS_GELU = "bias + gelu"


@dataclass(frozen=True)
class PostNorm:
    """`norm(dropout(linear(input)) + residual)`, from children of these names."""

    linear: str
    dropout: str
    norm: str

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 2 or not all(map(joins.takes_kernels, args)):
            return NotImplemented
        linear, dropout, norm = (getattr(block, n) for n in (self.linear, self.dropout, self.norm))
        if linear is None or dropout is None or norm is None:
            return NotImplemented
        return joins.add_norm(args[0], dropout, args[1], norm, linear=linear)[0]


@dataclass(frozen=True)
class Chain:
    """Children applied in turn. A step of two names is a linear layer and its GELU."""

    steps: tuple[tuple[str, ...], ...]

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not joins.takes_kernels(args[0]):
            return NotImplemented
        steps = [[getattr(block, name) for name in step] for step in self.steps]
        if any(child is None for step in steps for child in step):
            return NotImplemented
        hidden = args[0]
        for first, *gelu in steps:
            hidden = (
                joins.linear_gelu(first, gelu[0], hidden) if gelu else joins.call(first, hidden)
            )
        return hidden


def _input_count(block: nn.Module) -> int:
    return len(inspect.signature(class_of(block).forward).parameters) - 1


def match_post_norm(block: nn.Module) -> Match | None:
    children = block._modules
    dropouts = [name for name, child in children.items() if isinstance(child, nn.Dropout)]
    norms = [name for name, child in children.items() if isinstance(child, nn.LayerNorm)]
    if not (len(children) == 3 and len(dropouts) == len(norms) == 1 and _input_count(block) == 2):
        return None
    (dropout,), (norm,) = dropouts, norms
    (linear,) = set(children) - {dropout, norm}

    def expected(self: Any, input: Symbol, residual: Symbol) -> Any:
        return getattr(self, norm)(getattr(self, dropout)(getattr(self, linear)(input)) + residual)

    require_only_child_calls(block)
    inputs = Symbol("input"), Symbol("residual")
    calls = trace(block, class_of(block).forward, *inputs)
    if calls != trace(block, expected, *inputs):
        raise unknown_version(f"it computes {calls[-1]}")
    require_joinable(children[dropout], children[norm])
    return Match(PostNorm(linear, dropout, norm), RESIDUAL_NORM, (dropout, norm))


def require_joinable(dropout: Any, norm: Any) -> None:
    if not joins.can_join_norm(dropout, norm):
        raise UnsuitableError("its dropout or its norm is not the plain torch layer")


def match_chain(block: nn.Module) -> Match | None:
    children = block._modules
    if not (
        any(map(joins.gelu_of, children.values()))
        and any(
            joins.is_linear(c) and c._parameters.get("bias") is not None
            for c in children.values()
            if c is not None
        )
        and _input_count(block) == 1
        and not isinstance(block, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    ):
        return None
    require_only_child_calls(block)
    *calls, result = trace(block, class_of(block).forward, Symbol("input"))
    names = [call.partition("(")[0] for call in calls]
    nested = list(itertools.accumulate(names, lambda text, f: f"{f}({text})", initial="input"))
    if [*calls, result] != [*nested[1:], nested[-1]]:
        raise unknown_version(f"it computes {result}")
    steps: list[tuple[str, ...]] = []
    for name in names:
        if steps and joins.is_linear(children[steps[-1][-1]]) and joins.gelu_of(children[name]):
            steps[-1] += (name,)
        else:
            steps.append((name,))
    absorbed = tuple(step[1] for step in steps if len(step) == 2)
    return Match(Chain(tuple(steps)), BIAS_GELU, absorbed) if absorbed else None
