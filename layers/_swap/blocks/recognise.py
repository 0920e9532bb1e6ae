"""Decides what becomes of a module that has children, once those are swapped."""

from contextlib import suppress
from typing import Any

from torch import nn

from fusezoo.layers._swap.blocks import encoder_layer, joins
from fusezoo.layers._swap.blocks.attention import assume_forward
from fusezoo.layers._swap.blocks.decorators import layers_of
from fusezoo.layers._swap.blocks.gates import Gate, rewrite_gates
from fusezoo.layers._swap.blocks.left import (
    looks_like_block,
    may_have_gate,
    why_unjoined,
    why_untried,
)
from fusezoo.layers._swap.blocks.patterns import Join, rewrite
from fusezoo.layers._swap.blocks.probe import confirm
from fusezoo.layers._swap.blocks.program import Block, entry_conditions, function_of, write
from fusezoo.layers._swap.blocks.steps import Trace
from fusezoo.layers._swap.blocks.tracer import trace
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Match
from fusezoo.layers._swap.retype import require_free, stock_of
from fusezoo.ops._core.private import has_hooks


def match_block(block: nn.Module) -> Match | None:
    try:
        if looks_like_block(block):
            return _match(block)
        # One that turns out to have no gate gets no line in the report.
        with suppress(UnsuitableError):
            if may_have_gate(block) and (match := _match(block, needs_gate=True)):
                return match
        if reason := why_untried(block):
            raise UnsuitableError(reason)
        return None
    except UnsuitableError:
        raise
    except Exception as error:  # the module's own code, such as a property
        raise UnsuitableError(f"reading it raised {type(error).__name__}: {error}") from error


def _match(block: nn.Module, needs_gate: bool = False) -> Match | None:
    if isinstance(block, nn.Sequential):
        raise UnsuitableError("the layers of an nn.Sequential are fused one by one")
    require_free(block)
    stock = stock_of(block)
    own = layers_of(stock.forward)[-1]
    if is_encoder_layer := isinstance(block, nn.TransformerEncoderLayer):
        encoder_layer.require_torchs_own(stock)
    function: Any = encoder_layer.restated if is_encoder_layer else own
    traced = trace(block, function)
    paths, kernels, gates = [], [], []
    for traced_steps in traced.paths:
        steps, found_gates = rewrite_gates(traced, traced_steps)
        parts = list(rewrite(traced, steps))
        paths.append([step for join in parts for step in join.steps])
        kernels += [join for join in parts if join.description]
        gates += found_gates
    if needs_gate and not gates:
        return None
    kernels += [_as_join(block, gate) for gate in gates]
    if not kernels:
        if reason := why_unjoined(traced):
            raise UnsuitableError(reason)
        return None

    new = function_of(write(traced, paths, own, []), own)
    confirm(block, traced, own, new, **{"training": True} if is_encoder_layer else {})
    conditions = entry_conditions(traced)
    notes = [*_limits(block, traced), *(note for join in kernels for note in _notes(block, join))]
    if is_encoder_layer:
        conditions.append(f"{traced.source.name(encoder_layer.is_training)}(self, src)")
        notes.insert(0, "inference stays with torch")
    assume_forward(traced.source, stock)
    found = sorted({join.description for join in kernels})
    descriptions = ", ".join(text for text in found if f"bias + {text}" not in found)
    return Match(
        (Block(write(traced, paths, own, conditions), traced.source.assumptions()),),
        "; ".join([descriptions, *dict.fromkeys(notes)]),
        tuple(path for join in kernels for path in join.absorbed),
        {name: match for join in kernels for name, match in join.children.items()},
    )


def _as_join(block: nn.Module, gate: Gate) -> Join:
    description, linear = gate.description, getattr(block, gate.linear or "", None)
    if joins.is_linear(linear):
        description += f", recomputed for {gate.linear} in backward"
    return Join(0, [], description, gate.absorbed)


def _limits(block: nn.Module, traced: Trace) -> list[str]:
    """Ordinary calls that take a branch which was not traced, and so are not joined."""
    notes = []
    if traced.training is not None:
        notes.append(f"only in {'training' if traced.training else 'eval'} mode")
    called = {step.child for steps in traced.paths for step in steps}
    absent = [name for name, is_none in traced.is_none.items() if is_none]
    if absent and any(name not in called for name, _ in block.named_children()):
        notes.append(f"only without {' or '.join(absent)}")
    return notes


def _notes(block: nn.Module, join: Join) -> list[str]:
    """What keeps a part of the kernel's work with the block's own modules, as things stand."""
    modules = dict(block.named_modules(remove_duplicate=False))
    paths = [path for path in (join.linear, *join.absorbed) if path in modules]
    notes = [f"not while {path} has a hook" for path in paths if has_hooks(modules[path])]
    if join.linear in modules and not joins.is_linear(linear := modules[join.linear]):
        notes.append(f"{join.linear} is a {type(linear).__name__}, and adds its own bias")
    return notes
