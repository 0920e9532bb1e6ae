"""The `swap` function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fusezoo.layers._swap.attention import match_attention
from fusezoo.layers._swap.blocks import match_block
from fusezoo.layers._swap.check import Example, check_swap
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Match
from fusezoo.layers._swap.leaves import list_compound_norm, match_leaf
from fusezoo.layers._swap.loss import Deferring, advice, matches_for, output_layers
from fusezoo.layers._swap.products import match_products
from fusezoo.layers._swap.report import SwapReport
from fusezoo.layers._swap.retype import Change, changes_for, fusions_of, has_body, stock_of
from fusezoo.layers._swap.rotation import match_rotation
from fusezoo.layers._swap.rules import match_rule

# Gives a match, or None for a module of no interest, or raises UnsuitableError with the reason.
Recogniser = Callable[[nn.Module], Match | None]


def swap(
    model: nn.Module, *, example_inputs: Any = None, blocks: bool = True, loss: bool = False
) -> SwapReport:
    """Makes the layers of `model` run fused kernels, in place.

    Every module and parameter stays the same object, so optimizers, hooks, ties and state-dict
    keys are unaffected. If anything fails, the model is left as it was. A later call with more
    options adds what they allow.

    Args:
        model: Any module.
        example_inputs: A tensor, a tuple of positional arguments or a mapping of keyword arguments
            for `model`. If given, outputs and gradients are compared before and after, and the
            report tells which modules ran a kernel and how long a step takes.
        blocks: Also reach into blocks: join residual sums with their norms, and fuse MLPs, rotary
            positions and attention.
        loss: Also fuse a language model's output layer with its cross-entropy. The logits are then
            computed only if something else uses them.

    Returns:
        A report of what was swapped and what was skipped, with an `undo()` method.

    Raises:
        SwapError: The model fails on `example_inputs`, or computes something else once swapped.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap: model must be an nn.Module, got {type(model).__name__}")
    for name, flag in (("blocks", blocks), ("loss", loss)):
        if not isinstance(flag, bool):
            raise TypeError(f"swap: {name} must be True or False, got {flag!r}")
    example = None if example_inputs is None else Example(model, example_inputs)

    names = {module: name for name, module in model.named_modules()}
    changes: list[Change] = []
    reasons: dict[nn.Module, str] = {}
    losses = dict(matches_for(model, output_layers(model, example))) if loss else {}
    try:
        for recognise in [_match_layer, *(_OF_BLOCKS if blocks else ()), list_compound_norm]:
            # Scopes reach into a forward that stays as it is, whatever else was found of it.
            _walk(names, recognise, changes, reasons, recognise in _SCOPES)
        _walk(names, losses.get, changes, reasons, True)
        places = {module: place for place, module in enumerate(names)}
        changes.sort(key=lambda change: places[change.module])
        check = check_swap(example, changes) if example and changes else None
    except BaseException:
        for change in reversed(changes):
            change.revert()
        raise
    changed = {change.module for change in changes}
    fused = [m for m in names if any(fusion.kind != "products" for fusion in fusions_of(m))]
    reasons = {m: "already fused" for m in fused if m not in changed} | reasons
    skipped = [(name, stock_of(m), reasons[m]) for m, name in names.items() if m in reasons]
    return SwapReport(changes, skipped, check, model, _notes(model, loss and not losses))


def _notes(model: nn.Module, found_no_output_layer: bool) -> list[str]:
    if found_no_output_layer:
        return ["loss=True found no output layer. Give example_inputs that reach the loss."]
    is_fused = any(isinstance(f, Deferring) for m in model.modules() for f in fusions_of(m))
    return [] if is_fused else list(advice(model))


def _walk(
    names: dict[nn.Module, str],
    recognise: Recogniser,
    changes: list[Change],
    reasons: dict[nn.Module, str],
    takes_skipped: bool,
) -> None:
    """Adds to `changes` and `reasons`, taking children before their parents."""
    for module in reversed(names):
        if module in reasons and not takes_skipped:
            continue
        try:
            match = recognise(module)
            for change in changes_for(module, match) if match else ():
                changes.append(replace(change, name=names[change.module]))
                changes[-1].apply()
        except UnsuitableError as reason:
            reasons.setdefault(module, str(reason))


def _match_layer(module: nn.Module) -> Match | None:
    if has_body(module):
        return None
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsuitableError("it is compiled TorchScript")
    return match_rule(stock_of(module)) or match_leaf(module)


def _match_block(module: nn.Module) -> Match | None:
    return None if has_body(module) else match_block(module)


_OF_BLOCKS = (match_rotation, _match_block, match_attention, match_products)
_SCOPES = (match_rotation, match_attention, match_products)
