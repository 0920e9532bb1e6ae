"""Runs a gated MLP's activation, product and last linear layer together.

Each function here takes the place of one step. While nobody could tell, it does nothing but hand on
a `Pending`. Otherwise it computes what is pending, and then does as the step did.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusezoo import ops
from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._swap.blocks import joins
from fusezoo.layers._swap.blocks.activations import Activation
from fusezoo.layers._swap.leaves import is_ordinary
from fusezoo.ops._core.checks import check_number
from fusezoo.ops._core.layouts import memory_order
from fusezoo.ops._core.paths import device_type, needs_grad, use_kernel
from fusezoo.ops._core.private import checkpoint_frame
from fusezoo.ops._gated_linear import gated_linear
from fusezoo.ops.gates import gated, gated_halves, has_whole_halves


class Pending:
    """`dropout(callee(gate) * up, p).to(dtype)`, as far as it has got."""

    def __init__(self, callee: Any, activation: Activation, gate: Tensor) -> None:
        self.callee, self.kind, self.gate = callee, activation.kind, gate
        self.dtype = activation.dtype(callee, gate)
        self.up: Any = None  # and None again where `gate` has become the tensor of both halves
        self.p = 0.0

    def to(self, target: Any) -> Any:
        if isinstance(target, torch.dtype) and torch.promote_types(self.dtype, target) == target:
            self.dtype = target
            return self
        return computed(self).to(target)


def activate(callee: Any, activation: Activation, gate: Any) -> Any:
    """`callee(gate)`"""
    if _is_one_decoded_token(gate):
        return callee(gate)
    is_intact = as_in_forward(activation.holds(callee), callee, "joined")
    if is_intact and is_ordinary(gate) and use_kernel(gate):
        return Pending(callee, activation, gate)
    return callee(gate)


def multiply(times: Callable[[Any, Any], Any], left: Any, right: Any, joint: Any) -> Any:
    """`times(left, right)`. A `joint` was cut in two along its rows, for the gate and then up."""
    pending, up = (left, right) if isinstance(left, Pending) else (right, left)
    if not isinstance(pending, Pending):
        return times(left, right)
    gate = pending.gate
    if not (
        is_ordinary(up)
        and up.dtype == gate.dtype
        and up.shape == gate.shape
        and up.device == gate.device
        and use_kernel(up)
        # torch lays a product out as its first factor, and the kernel as the gate.
        and (pending is left or up.stride() == gate.stride())
    ):
        activated = pending.callee(gate)
        return times(activated, up) if pending is left else times(up, activated)
    is_whole = joint is not None and joint.shape[-1] == 2 * gate.shape[-1]
    if is_whole and _has_rows(joint) and has_whole_halves(joint):
        pending.gate, up = joint, None
    if times is not operator.imul:
        pending.dtype = torch.promote_types(pending.dtype, gate.dtype)
    pending.up = up
    return pending


def drop(dropout: Any, input: Any) -> Any:
    """`dropout(input)`"""
    if not (isinstance(input, Pending) and not input.p and joins.can_skip_dropout(dropout)):
        return dropout(computed(input))
    if dropout.training:
        input.p = check_number("dropout", "p", dropout.p, 0.0, 1.0)
    return input


def project(linear: Any, input: Any) -> Any:
    """`linear(input)`. The input is needed again only for the gradient of the weight."""
    may_pay = isinstance(input, Pending) and needs_grad(input.gate, input.up) and not _is_rerun()
    operands = joins.operands_of(linear) if may_pay else None
    if operands is not None:
        (weight, bias), gate = operands, input.gate
        device, dtypes = device_type(gate), (input.dtype, weight.dtype)
        if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
            dtypes = (torch.get_autocast_dtype(device),) * 2
        if (
            weight.requires_grad
            and dtypes == (gate.dtype,) * 2
            and _has_rows(gate)
            and gate.numel()
        ):
            bias = None if bias is None else bias.to(gate.dtype)
            return gated_linear(gate, input.up, weight.to(gate.dtype), bias, input.kind, input.p)
    return linear(computed(input))


def computed(input: Any) -> Any:
    if not isinstance(input, Pending):
        return input
    gate, up, kind = input.gate, input.up, input.kind
    output = gated_halves(gate, kind) if up is None else gated(gate, up, kind)
    output = ops.dropout(output, input.p) if input.p else output
    return output if output.dtype == input.dtype else output.to(input.dtype)


def _is_one_decoded_token(gate: Any) -> bool:
    """There torch's two ops take less time than the checks that lead to the kernel."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or type(gate) is not Tensor:
        return False
    return not gate.is_nested and gate.shape[:-1] == (1, 1)


def _has_rows(tensor: Tensor) -> bool:
    dims = list(range(tensor.dim()))
    return len(dims) > 0 and (tensor.is_contiguous() or memory_order(tensor) == dims)


def _is_rerun() -> bool:
    """A checkpoint keeps nothing anyway, and its rerun stops short of torch's own last product."""
    return not torch.compiler.is_compiling() and checkpoint_frame()[0] is not None
