"""A norm's backward pass under `create_graph=True`, in half the ops of the reference.

A Laplacian, as in variational Monte Carlo, spends much of its time here.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.op import reference_gradients
from fusezoo.ops._core.paths import apply, use_backward_kernel, use_kernel
from fusezoo.ops._norm.kernels import norm_backward, norm_forward
from fusezoo.ops.reference import norm as reference
from fusezoo.ops.reference._precision import widened


def _is_ordinary(grad_output: Tensor, statistics: Tensor, dims: int) -> bool:
    """Whether no row took the slow path. Asking would stall a GPU, so there the answer is no."""
    if not (grad_output.is_cpu and grad_output.numel() and use_kernel(grad_output)):
        return False
    return statistics[: math.prod(grad_output.shape[:-dims])].min().item() > 0


class _Standardized(torch.autograd.Function):
    """Rows (count, width) normalized without weight or bias, and their reciprocal deviations."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, eps: float, rms: bool) -> tuple[Tensor, Tensor]:
        y, statistics = norm_forward(rows, None, None, 1, 0.0, eps, rms)
        reciprocal = statistics[: len(rows), None].clone()
        ctx.save_for_backward(rows, statistics, y, reciprocal)
        ctx.eps, ctx.rms = eps, rms
        return y, reciprocal

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_reciprocal: Tensor) -> tuple[Tensor, None, None]:
        rows, statistics, y, reciprocal = ctx.saved_tensors
        if use_backward_kernel(grad_y):
            grad = norm_backward(grad_y, rows, statistics, None, None, 1, 0.0, ctx.eps, ctx.rms)[0]
        else:
            grad = _input_gradient(grad_y, y, reciprocal, ctx.rms)
        return grad.addcmul(y, grad_reciprocal * reciprocal * reciprocal / -y.shape[1]), None, None


def _input_gradient(grad: Tensor, y: Tensor, reciprocal: Tensor, rms: bool) -> Tensor:
    # Sums, unlike means, have a derivative that is a view.
    def negated_mean(values: Tensor) -> Tensor:
        return values.sum(1, keepdim=True) / -y.shape[1]

    centred = grad if rms else grad + negated_mean(grad)
    return (centred + y * negated_mean(centred * y)) * reciprocal


def graph_backward(
    grad_output: Tensor, input: Tensor, statistics: Tensor, weight: Any, bias: Any, *settings: Any
) -> Sequence[Tensor | None]:
    """The gradients of input, weight and bias."""
    dims, weight_offset, eps, rms = settings
    if not _is_ordinary(grad_output, statistics, dims):
        with torch.enable_grad():
            tensors = (input.to(grad_output.dtype), weight, bias)  # autocast may have widened it
        return reference_gradients(reference.norm, tensors, settings, grad_output)
    rows, grad = (widened(x).reshape(-1, x.shape[-dims:].numel()) for x in (input, grad_output))
    y, reciprocal = apply(_Standardized, rows, eps, rms)
    grad_weight = grad_bias = None
    if bias is not None and bias.requires_grad:
        grad_bias = grad.sum(0).view_as(bias).to(bias.dtype)
    if weight is not None:
        if weight.requires_grad:
            grad_weight = (grad * y).sum(0).view_as(weight).to(weight.dtype)
        grad = grad * (weight.flatten().to(grad.dtype) + weight_offset)
    grad_input = _input_gradient(grad, y, reciprocal, rms).view_as(input).to(input.dtype)
    return grad_input, grad_weight, grad_bias
