"""Bias, dropout, residual sum and norm in one pass."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_choice, check_companion, check_number
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops._core.op import Op, reference_gradients
from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops._norm import autocast_widens, kernel_widens, norm
from fusezoo.ops._norm.kernels import output_like, statistics_like
from fusezoo.ops.dropout import draw_mask, reference_factors
from fusezoo.ops.reference import residual_norm as reference
from fusezoo.ops.reference._precision import widened
from fusezoo.ops.reference.dropout import keep_factors
from fusezoo.ops.reference.norm import norm as reference_norm
from fusezoo.ops.residual_bias import checked_terms

_OP = "residual_norm"
_PARAMETERS = "Tensor? bias, Tensor? weight, Tensor? norm_bias, Tensor? mask"
_SETTINGS = "float alpha, float p, float eps, bool rms"

_normalize = define(
    f"residual_norm_forward(Tensor input, Tensor residual, {_PARAMETERS}, {_SETTINGS}, "
    "bool widen=False) -> (Tensor, Tensor, Tensor)",
    lambda _x, r, _b, _w, _nb, _mask, _alpha, _p, _eps, rms, widen=False: (
        output_like(r, widen),
        dense_like(r),
        statistics_like(r, 1, rms),
    ),
)
_gradients = define(
    "residual_norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor sum, Tensor statistics, "
    f"{_PARAMETERS}, ScalarType? input_dtype, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda _dy, _ds, total, _statistics, bias, weight, norm_bias, _mask, input_dtype, *_: (
        None if input_dtype is None else dense_like(total, input_dtype),
        *map(dense_like, (total, bias, weight, norm_bias)),
    ),
)


def _forward(input: Tensor, residual: Tensor, *rest: Any) -> Any:
    bias, weight, norm_bias, alpha, p, eps, rms, *widen = rest
    mask = draw_mask(input, p) if p else None
    output, total, statistics = _normalize(
        input, residual, bias, weight, norm_bias, mask, alpha, p, eps, rms, *widen
    )
    # Where the two gradients are equal, one tensor serves for both.
    equal = mask is None and alpha == 1 and input.dtype is residual.dtype
    saved = (total, statistics, bias, weight, norm_bias, mask)
    return (output, total), saved, (None if equal else input.dtype, alpha, p, eps, rms)


def _backward(*arguments: Any) -> Any:
    grads = _gradients(*arguments)
    return (grads[1], *grads[1:]) if grads[0] is None else grads


def _graph_backward(grad_output: Tensor | None, grad_sum: Tensor | None, *rest: Any) -> Any:
    total, _, bias, weight, norm_bias, mask, _, alpha, p, eps, rms = rest
    grad = None if grad_sum is None else widened(grad_sum)
    grad_weight = grad_norm_bias = None
    if grad_output is not None:
        with torch.enable_grad():
            inputs = (widened(total), weight, norm_bias)
        through_norm, grad_weight, grad_norm_bias = reference_gradients(
            reference_norm, inputs, (1, 0.0, eps, rms), widened(grad_output)
        )
        grad = through_norm if grad is None else grad + through_norm
    if grad is None:
        return (None,) * 5
    grad_input = grad if mask is None else grad * keep_factors(mask, total, p)
    grad_bias = None if bias is None else grad_input.sum_to_size(bias.shape)
    return grad_input, grad * alpha, grad_bias, grad_weight, grad_norm_bias


def _reference(input: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    bias, weight, norm_bias, alpha, p, eps, rms = rest
    keep = reference_factors(input, p) if p else None
    return reference.residual_norm(input, residual, bias, weight, norm_bias, keep, alpha, eps, rms)


def _stand_in(input: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    bias, weight, norm_bias, alpha, p, eps, rms = rest
    # In the input's dtype, torch draws the mask that it would for a dropout on its own.
    branch = input if bias is None else input + bias.to(input.dtype)
    total = torch.dropout(branch, p, True).add(residual, alpha=alpha).contiguous()
    op = "rms_norm" if rms else "layer_norm"
    return norm(op, total, total.shape[-1], weight, norm_bias, 0.0, eps), total


_RESIDUAL_NORM = Op(
    "ResidualNorm",
    _reference,
    kernel=lambda *arguments: _forward(*arguments)[0],
    forward=_forward,
    backward=_backward,
    graph_backward=_graph_backward,
    stand_in=_stand_in,
    zero_fills_grads=False,
)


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
    if needs_detour(input, residual, bias, weight, norm_bias, alpha):
        options = {"alpha": alpha, "p": p, "training": training, "eps": eps, "kind": kind}
        return detour(residual_norm, input, residual, bias, weight, norm_bias, **options)
    input, residual, alpha = checked_terms(_OP, input, residual, alpha)
    if not (shape := input.shape):
        raise ValueError(f"{_OP}: input must have at least one dimension, got shape ()")
    row, device = (shape[-1],), input.device
    check_companion(_OP, "bias", bias, row, device)
    check_companion(_OP, "weight", weight, row, device)
    check_companion(_OP, "norm_bias", norm_bias, row, device)
    check_choice(_OP, "kind", kind, ("layer", "rms"))
    p = check_number(_OP, "p", p, 0.0, 1.0)
    eps = check_number(_OP, "eps", eps, 0.0)
    rms = kind == "rms"
    tensors = (input, residual, bias, weight, norm_bias)
    settings = (alpha, p if training else 0.0, eps, rms)
    widens = autocast_widens("rms_norm" if rms else "layer_norm", residual)
    if isinstance(alpha, Tensor):
        output, total = _reference(*tensors, *settings)
    elif widens and kernel_widens(*tensors):
        return _RESIDUAL_NORM.run(tensors, (*settings, True))
    else:
        output, total = _RESIDUAL_NORM.run(tensors, settings)
    return output.float() if widens else output, total
