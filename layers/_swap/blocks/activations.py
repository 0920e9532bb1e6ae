"""Finds out whether a module, a function or a few traced steps compute the activation of a gate."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._swap.blocks.joins import gelu_of, is_unobserved
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.leaves import Gelu, Leaf, Silu, match_by_probing
from fusezoo.layers._swap.retype import fusions_of, stock_of
from fusezoo.layers._swap.rules import match_rule
from fusezoo.layers._swap.source import Code
from fusezoo.ops._core.paths import device_type
from fusezoo.ops.gates import gelu_form
from fusezoo.ops.reference.gates import SILU


@dataclass(frozen=True, eq=False)
class Activation:
    kind: int  # as the gate kernels number them
    holds: Callable[[Any], bool]  # whether calling this callee would compute it, and nothing else
    own: Callable[[Any, Tensor], Tensor]  # runs the callee's own code
    _dtypes: dict[tuple[Any, ...], torch.dtype] = field(default_factory=dict)

    def dtype(self, callee: Any, input: Tensor) -> torch.dtype:
        """That of `callee(input)`: some compute in float32, or autocast makes them."""
        if torch.compiler.is_compiling():
            return self.own(callee, input.new_ones(1, 2)).dtype  # the compiler drops unused ops
        device = device_type(input)
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (device, autocast, input.dtype)
        if key not in self._dtypes:
            self._dtypes[key] = self.own(callee, input.new_ones(1, 2)).dtype
        return self._dtypes[key]


def activation_of_module(module: nn.Module) -> Activation | None:
    classes: Any = type(module), stock_of(module)
    if gelu := gelu_of(module):
        return _of_class(*classes, gelu)
    if fusions_of(module) or list(module.children()) or "forward" in vars(module):
        return None
    is_foreign = not type(module).__module__.startswith("torch.")
    leaf = _formula(module) if is_foreign or isinstance(module, nn.SiLU) else None
    return _of_class(*classes, leaf) if isinstance(leaf, Silu) else None


def _formula(module: nn.Module) -> Leaf | None:
    try:
        match_rule(type(module))  # which raises if the class is opted out
        (leaf,) = match_by_probing(module).fusions
    except UnsuitableError:
        return None
    return leaf if isinstance(leaf, Gelu | Silu) else None


def _kind(leaf: Leaf) -> int:
    return gelu_form("swap", leaf.approximate) if isinstance(leaf, Gelu) else SILU


@functools.cache
def _of_class(cls: Any, stock: type[nn.Module], leaf: Leaf) -> Activation:
    forward, settings_hold = (
        getattr(cls, "_fusezoo_forward", cls.forward),
        leaf.assumptions.function(),
    )

    def holds(module: Any) -> bool:
        return type(module) is cls and is_unobserved(module, forward) and settings_hold(module)

    return Activation(_kind(leaf), holds, stock.forward)


class _Holder(nn.Module):
    """Lets a function be probed, and its settings watched, as a module's are."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input)


def is_function(value: Any) -> bool:
    """Not so a bound method or a callable object, whose state a probe could change."""
    if isinstance(value, functools.partial):
        return is_function(value.func)
    return inspect.isfunction(value) or inspect.isbuiltin(value)


@functools.cache
def activation_of_code(code: Code) -> tuple[Callable[[Tensor], Tensor], Activation] | None:
    holder = _Holder(code.function())
    leaf = _formula(holder)
    if leaf is None:
        return None
    settings_hold = leaf.assumptions.function()
    activation = Activation(_kind(leaf), lambda _: settings_hold(holder), lambda f, x: f(x))
    return holder.function, activation
