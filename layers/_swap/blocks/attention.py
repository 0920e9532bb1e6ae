"""Children, such as GPT-2's attention, that end in a projection and a dropout of their own.

Their parent joins those two with its residual sum and norm. The child is not traced: a copy of its
forward, in which those two names mean the identity, runs on the module itself.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._swap.attention import match_attention
from fusezoo.layers._swap.blocks.bytecode import Ending, ending_of, is_tail_call
from fusezoo.layers._swap.blocks.decorators import copy_of, layers_of, rewrap
from fusezoo.layers._swap.blocks.joins import is_unobserved
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Fusion, Match, Method
from fusezoo.layers._swap.retype import fusions_of, stock_of
from fusezoo.layers._swap.source import Code, Source


def _identity(module: nn.Module, input: Any) -> Any:
    return input


@dataclass(frozen=True)
class Opening(Fusion):
    ending: Ending
    assumptions: Code

    kind = "opening"
    is_body = True

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Any]:
        function = layers_of(stock.forward)[-1]
        left_out = (self.ending.first, self.ending.second)
        names = ("_fusezoo_identity" if n in left_out else n for n in function.__code__.co_names)
        opened = copy_of(function, code=function.__code__.replace(co_names=tuple(names)))
        return {
            "_fusezoo_opened_forward": rewrap(stock.forward, opened),
            "_fusezoo_identity": _identity,
            "_fusezoo_ending": (*left_out, self.ending.position),
            "_fusezoo_assumptions_hold": self.assumptions.function(),
        }


def open_up(child: Any, ending: tuple[str, str, int | None]) -> tuple[Any, Any, Any]:
    """What to call in place of `child`, and the projection and dropout that then remain."""
    cls = type(child)
    if getattr(cls, "_fusezoo_ending", None) != ending:
        return child, None, None
    is_intact = is_unobserved(child, cls._fusezoo_forward) and child._fusezoo_assumptions_hold()
    projection, dropout = getattr(child, ending[0]), getattr(child, ending[1])
    if not as_in_forward(is_intact, child, "joined") or projection is None or dropout is None:
        return child, None, None
    if "forward" in child.__dict__ and is_intact:
        return partial(child.forward.watch, child._fusezoo_opened_forward), projection, dropout
    return child._fusezoo_opened_forward, projection, dropout


def match_ending(child: Any) -> tuple[Ending, Match] | None:
    has_other_body = any(f.is_body and not isinstance(f, Opening) for f in fusions_of(child))
    if not isinstance(child, nn.Module) or has_other_body:
        return None
    stock = stock_of(child)
    try:
        *wrappers, function = layers_of(stock.forward)
    except UnsuitableError:
        return None
    ending = ending_of(function.__code__)
    if ending is None or not all(is_tail_call(wrapper.__code__) for wrapper in wrappers):
        return None
    source = Source("self")
    assume_forward(source, stock)
    match = Match(
        (Opening(ending, source.assumptions()),), "its last two layers join its block's kernel"
    )
    return ending, _with_attention(match, child)


def assume_forward(source: Source, stock: type[nn.Module]) -> None:
    source.assume_same(f"{source.name(stock)}.forward", stock.forward)
    function = layers_of(stock.forward)[-1]
    source.assume_same(f"{source.name(function)}.__code__", function.__code__)


def _with_attention(match: Match, child: nn.Module) -> Match:
    """In a pickle of release 0.1.0 only the block is marked, and its attention had our masks."""
    try:
        own = match_attention(child)
    except UnsuitableError:
        own = None
    if own is None:
        return match
    description = f"{match.description}, {own.description}"
    return Match((*match.fusions, *own.fusions), description, own.absorbed)
