"""Bias, dropout, residual sum and norm in one pass."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_choice, check_column_parameter, check_number
from fusezoo.ops._core.native import define
from fusezoo.ops._core.paths import (
    apply,
    needs_grad,
    reference_gradients,
    use_backward_kernel,
    use_kernel,
)
from fusezoo.ops._fakes import dense_like, statistics_like
from fusezoo.ops._masks import draw_mask, reference_factors
from fusezoo.ops._norm import autocast_widens
from fusezoo.ops._residual import check_terms, checked_alpha, kernel_terms
from fusezoo.ops.reference import residual_norm as reference
from fusezoo.ops.reference._precision import widened
from fusezoo.ops.reference.dropout import keep_factors
from fusezoo.ops.reference.norm import norm as reference_norm

_OP = "residual_norm"
_PARAMETERS = "Tensor? bias, Tensor? weight, Tensor? norm_bias, Tensor? mask"
_SETTINGS = "float alpha, float p, float eps, bool rms"


@define(
    f"residual_norm_forward(Tensor input, Tensor residual, {_PARAMETERS}, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)"
)
def _forward(_input: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    return dense_like(residual), dense_like(residual), statistics_like(residual, 1, rms=rest[-1])


@define(
    "residual_norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor sum, Tensor statistics, "
    f"{_PARAMETERS}, ScalarType? input_dtype, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def _backward(_dy: Tensor, _ds: object, total: Tensor, _stats: Tensor, *rest: Any) -> Any:
    bias, weight, norm_bias, _mask, input_dtype = rest[:5]
    grad_input = None if input_dtype is None else dense_like(total, input_dtype)
    return grad_input, *map(dense_like, (total, bias, weight, norm_bias))


class _ResidualNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor,
        bias: Tensor | None,
        weight: Tensor | None,
        norm_bias: Tensor | None,
        mask: Tensor | None,
        settings: tuple[float, float, float, bool],
    ) -> tuple[Tensor, Tensor]:
        output, total, statistics = _forward(
            input, residual, bias, weight, norm_bias, mask, *settings
        )
        ctx.save_for_backward(total, statistics, bias, weight, norm_bias, mask)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        ctx.settings = settings
        # Where the two gradients are equal, one tensor serves for both.
        equal = mask is None and settings[0] == 1 and input.dtype is residual.dtype
        ctx.input_dtype = None if equal else input.dtype
        return output, total

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if grad_output is None or not use_backward_kernel(grad_output, grad_sum):
            return *_reference_backward(grad_output, grad_sum, saved, *ctx.settings), None, None
        grad_input, grad_residual, *rest = _backward(
            grad_output, grad_sum, *saved, ctx.input_dtype, *ctx.settings
        )
        if ctx.input_dtype is None:
            grad_input = grad_residual
        return grad_input, grad_residual, *rest, None, None


def _reference_backward(
    grad_output: Tensor | None,
    grad_sum: Tensor | None,
    saved: tuple[Any, ...],
    alpha: float,
    p: float,
    eps: float,
    rms: bool,
) -> tuple[Tensor | None, ...]:
    total, _, bias, weight, norm_bias, mask = saved
    grad = None if grad_sum is None else widened(grad_sum)
    grad_weight = grad_norm_bias = None
    if grad_output is not None:
        with torch.enable_grad():
            inputs = (widened(total), weight, norm_bias)
        through_norm, grad_weight, grad_norm_bias = reference_gradients(
            reference_norm, inputs, (1, 0.0, eps, rms), widened(grad_output)
        )
        assert through_norm is not None  # the sum is an output of this node, so it has a gradient
        grad = through_norm if grad is None else grad + through_norm
    if grad is None:
        return (None,) * 5
    grad_input = grad if mask is None else grad * keep_factors(mask, total, p)
    grad_bias = None if bias is None else grad_input.sum_to_size(bias.shape)
    return grad_input, grad * alpha, grad_bias, grad_weight, grad_norm_bias


def residual_norm(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None = None,
    weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    alpha: float | Tensor | None = 1.0,
    p: float = 0.0,
    training: bool = True,
    eps: float = 1e-5,
    kind: str = "layer",
) -> tuple[Tensor, Tensor]:
    """Returns `(norm(s), s)`, where `s = dropout(input + bias) + alpha * residual`.

    A pre-norm block carries `s` on as its residual; a post-norm block uses `norm(s)` alone.

    Args:
        input, residual: `(..., width)`, of one shape. `s` has their promoted dtype.
        bias, weight, norm_bias: `(width,)`, of any float dtype. The last two are the norm's.
        alpha: a number. A tensor works too, and gets its gradient, but takes the slower reference.
        kind: "layer" for LayerNorm, or "rms" for RMSNorm.
    """
    check_terms(_OP, input, residual, bias)
    if input.dim() == 0:
        raise ValueError(f"{_OP}: input must have at least one dimension, got shape ()")
    check_column_parameter(_OP, "weight", weight, input)
    check_column_parameter(_OP, "norm_bias", norm_bias, input)
    check_choice(_OP, "kind", kind, ("layer", "rms"))
    alpha = checked_alpha(_OP, alpha, input)
    p = check_number(_OP, "p", p, 0.0, 1.0)
    eps = check_number(_OP, "eps", eps, 0.0)
    rms, drops = kind == "rms", training and p > 0

    input, residual = kernel_terms(input, residual)
    tensors = (input, residual, bias, weight, norm_bias)
    if isinstance(alpha, Tensor) or not use_kernel(*tensors):
        keep = reference_factors(input, p) if drops else None
        output, total = reference.residual_norm(*tensors, keep, alpha, eps, rms)
    else:
        mask = draw_mask(input, p) if drops else None
        if needs_grad(*tensors):
            output, total = apply(_ResidualNorm, *tensors, mask, (alpha, p, eps, rms))
        else:
            output, total, _ = _forward(*tensors, mask, alpha, p, eps, rms)
    if autocast_widens("rms_norm" if rms else "layer_norm", output):
        output = output.float()
    return output, total
