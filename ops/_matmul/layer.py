"""`F.linear` and its gradients, on the chosen library."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusezoo.ops._core.op import Op
from fusezoo.ops._core.paths import needs_grad
from fusezoo.ops._matmul import choice
from fusezoo.ops._matmul.products import chosen_product, is_ours_to_choose, product

_CAST_BY_AUTOCAST = (torch.float32, *choice.NARROW)


def fastest_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`, on any device and under any transform."""
    return (linear if suits(input, weight, bias) else functional.linear)(input, weight, bias)


def linear_if_faster(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """As `F.linear`, or NotImplemented to leave the call to torch."""
    return linear(input, weight, bias) if suits(input, weight, bias) else NotImplemented


def suits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `linear` should take these. torch keeps whatever it would refuse."""
    if torch.compiler.is_compiling() or not isinstance(input, Tensor) or not input.is_cpu:
        return False
    if input.is_nested or input.dim() == 0 or weight.dim() != 2 or weight.layout != torch.strided:
        return False
    columns, depth = weight.shape
    rows = input.numel() // max(depth, 1)
    if not choice.may_pay(input.dtype, rows, depth * columns, weight.stride(1) > 1):
        return False
    tensors = (input, weight) if bias is None else (input, weight, bias)
    is_cast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if is_cast else input.dtype
    if dtype == torch.float32:
        pays = choice.should_use_onednn(rows, depth, columns)
    elif needs_grad(input, weight):
        pays = choice.should_widen(dtype, rows, depth, columns, takes_dots=False)
    else:
        # Autocast keeps a weight that it has cast, and here each call has to pay for that.
        useful_rows = rows // 4 if weight.dtype != dtype else rows
        pays = choice.should_widen(dtype, useful_rows, depth, columns, weight.stride(1) == 1)
    return (
        pays
        and input.shape[-1] == depth
        and (bias is None or bias.shape == (columns,))
        and all(t.dtype in (_CAST_BY_AUTOCAST if is_cast else (dtype,)) for t in tensors)
        and is_ours_to_choose(*tensors)
    )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        input, weight = input.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    if input.dim() == 2:
        return _LINEAR.run((input, weight, bias))
    rows = input.reshape(-1, input.shape[-1])
    return _LINEAR.run((rows, weight, bias)).view(*input.shape[:-1], -1)


def _kernel(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return chosen_product(rows, weight.T, bias)


def _forward(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    saved = rows if weight.requires_grad else None, weight if rows.requires_grad else None
    wants_bias = bias is not None and bias.requires_grad
    return _kernel(rows, weight, bias), saved, (not weight.is_contiguous(), wants_bias)


def _backward(
    grad: Tensor, rows: Tensor | None, weight: Tensor | None, is_transposed: bool, wants_bias: bool
) -> tuple[Tensor | None, ...]:
    multiply = _differentiable_product if torch.is_grad_enabled() else product
    grad_rows = None if weight is None else multiply(grad, weight)
    grad_weight = None
    if rows is not None:
        # In the weight's own layout, which spares autograd a copy.
        grad_weight = multiply(rows.T, grad).T if is_transposed else multiply(grad.T, rows)
    return grad_rows, grad_weight, grad.sum(0) if wants_bias else None


def _differentiable_product(left: Tensor, right: Tensor) -> Tensor:
    return fastest_linear(left, right.T)


_LINEAR: Op[Tensor] = Op(
    "Linear",
    functional.linear,
    kernel=_kernel,
    forward=_forward,
    backward=_backward,
    graph_backward=_backward,
)
