"""Rotary positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_float_tensor
from fusezoo.ops._core.layouts import detour, memory_order, needs_detour
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.paths import needs_grad, use_kernel
from fusezoo.ops._core.schemas import define
from fusezoo.ops.reference import rotary as reference
from fusezoo.ops.reference._precision import compute_dtype

_OP = "rotary"
_KERNEL_DIMS = 5


def _output_like(input: Tensor, *rest: Any) -> Tensor:
    order = (*rest[-1], input.dim() - 1)
    return torch.empty_permuted(input.shape, order, dtype=input.dtype, device=input.device)


# `order` has the leading dimensions as they lie in the output, outermost first.
_rotate = define(
    "rotary(Tensor input, Tensor cos, Tensor sin, bool interleaved, bool per_feature, "
    "bool transposed, int[] order) -> Tensor",
    _output_like,
)


def _reference(input: Tensor, *rest: Any) -> Tensor:
    *arguments, order = rest
    output, dims = reference.rotary(input, *arguments), list(range(len(order)))
    if list(order) == dims:
        return output
    return output.permute(*order, -1).contiguous().movedim(dims, order)


def _forward(input: Tensor, cos: Tensor, sin: Tensor, *settings: Any) -> Any:
    interleaved, per_feature, transposed, order = settings
    # The gradient is laid out as the output is, so that undoing a transpose costs no copy.
    back = interleaved, per_feature, not transposed, order
    return _rotate(input, cos, sin, *settings), (cos, sin), back


def _graph_backward(grad: Tensor, cos: Tensor, sin: Tensor, *settings: Any) -> Any:
    return _ROTARY.run((grad, cos, sin), settings), None, None


_ROTARY: Op[Tensor] = Op(
    "Rotary",
    _reference,
    kernel=_rotate,
    forward=_forward,
    backward=lambda *arguments: (_rotate(*arguments), None, None),
    graph_backward=_graph_backward,
)


def rotary(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns each pair `(a, b)` of the first R features into `(a cos - b sin, b cos + a sin)`.

    Args:
        input: `(..., T, D)`. The output has its shape and dtype, and its order in memory. Features
            past R pass through.
        cos, sin: Of any float dtype, and shapes that broadcast to `(..., T, R / 2)`. If they need
            a gradient they get it, but the call takes the slower reference.
        interleaved: Whether `a` and `b` are the even and the odd features, or else the halves of R.
    """
    if needs_detour(input, cos, sin):
        if isinstance(input, Tensor) and input.is_nested:
            raise TypeError(
                f"{_OP}: input is a nested tensor; pass its values(), with their angles"
            )
        return detour(rotary, input, cos, sin, interleaved=interleaved)
    check_float_tensor(_OP, "input", input)
    if not input.dim():
        raise ValueError(f"{_OP}: input must have a dimension, got shape ()")
    if not isinstance(interleaved, bool):
        raise TypeError(f"{_OP}: interleaved must be True or False, got {interleaved!r}")
    _check_table("cos", cos, input)
    _check_table("sin", sin, input)
    if sin.shape[-1] != cos.shape[-1]:
        raise ValueError(
            f"{_OP}: sin must have the {cos.shape[-1]} columns of cos, got shape {tuple(sin.shape)}"
        )
    return rotate(input, cos, sin, interleaved, False, False, leading_order(input))


def _check_table(name: str, table: Tensor, input: Tensor) -> None:
    check_float_tensor(_OP, name, table)
    if table.device != input.device:
        raise ValueError(
            f"{_OP}: {name} must be on the input's device {input.device}, got {table.device}"
        )
    if not broadcasts(table.shape, input.shape):
        raise ValueError(
            f"{_OP}: {name} must broadcast to the input's leading dimensions "
            f"{tuple(input.shape[:-1])} and have a last one, got shape {tuple(table.shape)}"
        )
    if 2 * table.shape[-1] > input.shape[-1]:
        raise ValueError(
            f"{_OP}: {name} must have one column for each pair of features, so at most "
            f"{input.shape[-1] // 2}, got shape {tuple(table.shape)}"
        )


def broadcasts(table: Sequence[int], input: Sequence[int]) -> bool:
    """Whether a table of this shape has a row for each row of an input of that shape."""
    return 0 < len(table) <= len(input) and all(
        table[dim] == 1 or table[dim] == input[dim] for dim in range(-len(table), -1)
    )


def leading_order(input: Tensor) -> list[int]:
    last = input.dim() - 1
    if input.is_contiguous():
        return list(range(last))
    return [dim for dim in memory_order(input) if dim != last]


def rotate(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    per_feature: bool,
    transposed: bool,
    order: list[int],
) -> Tensor:
    """As the reference, for arguments that fit."""
    form = interleaved, per_feature, transposed
    if needs_grad(cos, sin) or not use_kernel(input, cos, sin):
        return _reference(input, cos, sin, *form, order)
    if cos.dtype is not input.dtype or sin.dtype is not input.dtype:
        cos, sin = cos.to(compute_dtype(input.dtype)), sin.to(compute_dtype(input.dtype))
    if input.dim() <= _KERNEL_DIMS:
        return _ROTARY.run((input, cos, sin), (*form, order))
    # Too many dimensions: in the output's order, the outer ones become one.
    rows, dims = input.shape[:-1], list(range(len(order)))
    operands = (t.expand(*rows, -1).permute(*order, -1) for t in (input, cos, sin))
    merged = tuple(tensor.flatten(0, -_KERNEL_DIMS) for tensor in operands)
    output = _ROTARY.run(merged, (*form, dims[: _KERNEL_DIMS - 1]))
    return output.view(*(rows[dim] for dim in order), input.shape[-1]).movedim(dims, order)
