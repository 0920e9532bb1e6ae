"""The `swap` function."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fusezoo.layers._swap.check import check_swap
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.example import Example
from fusezoo.layers._swap.probe import Prober
from fusezoo.layers._swap.recognise import match_block, match_layer
from fusezoo.layers._swap.report import SwapReport
from fusezoo.layers._swap.retype import Change, Match, class_of, fused_class


def swap(model: nn.Module, *, example_inputs: Any = None, blocks: bool = True) -> SwapReport:
    """Makes the norms, dropouts and GELUs of `model` run fused kernels, in place.

    Every module and parameter stays the same object, so optimizers, hooks, ties and state-dict
    keys are unaffected. If anything fails, the model is left as it was.

    Args:
        model: Any module.
        example_inputs: A tensor, a tuple of positional arguments or a mapping of keyword arguments
            for `model`. If given, outputs and gradients are compared before and after, and the
            report tells which modules ran a kernel and how long a step takes.
        blocks: Also join bias + dropout + residual + norm, and bias + GELU, in known blocks.

    Returns:
        A report of what was swapped and what was skipped, with an `undo()` method.

    Raises:
        SwapError: The model fails on `example_inputs`, or computes something else once swapped.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap: model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(blocks, bool):
        raise TypeError(f"swap: blocks must be True or False, got {blocks!r}")
    example = None if example_inputs is None else Example(model, example_inputs)

    prober = Prober()
    passes: list[Callable[[nn.Module], Match | None]] = [lambda module: match_layer(module, prober)]
    if blocks:
        passes.append(match_block)
    modules = dict(model.named_modules())
    changes: dict[str, Change] = {}
    skipped: dict[str, str] = {}
    try:
        for recognise in passes:
            for name, module in modules.items():
                if name in changes or name in skipped:
                    continue
                try:
                    if match := recognise(module):
                        stock = class_of(module)
                        change = Change(
                            name, module, stock, fused_class(stock, match.fusion), match
                        )
                        change.apply()
                        changes[name] = change
                except UnsuitableError as reason:
                    skipped[name] = str(reason)
        in_order = [changes[name] for name in modules if name in changes]
        check = check_swap(example, in_order) if example and changes else None
    except BaseException:
        for change in changes.values():
            change.revert()
        raise
    left = [(name, class_of(modules[name]), skipped[name]) for name in modules if name in skipped]
    return SwapReport(in_order, left, check)
