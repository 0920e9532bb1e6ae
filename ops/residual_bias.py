"""A scaled residual and a bias, added in one pass."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core import checks
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.paths import needs_grad, use_kernel
from fusezoo.ops._core.private import is_view
from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops.reference import residual_bias as reference
from fusezoo.ops.reference._precision import widened

_OP = "residual_bias"
_ALPHA = "float alpha, Tensor? alpha_tensor"
_TERMS = f"Tensor input, Tensor residual, Tensor? bias, {_ALPHA}"

_add = define(f"residual_bias_forward({_TERMS}) -> Tensor", lambda _x, r, *_: dense_like(r))
_add_into = define(f"residual_bias_into(Tensor(a!) output, {_TERMS}) -> ()", lambda *_: None)
_gradients = define(
    f"residual_bias_backward(Tensor grad_output, Tensor? residual, Tensor? bias, {_ALPHA}, "
    "bool want_residual) -> (Tensor, Tensor, Tensor)",
    lambda dy, residual, bias, _alpha, _tensor, want_residual: (
        dense_like(dy if want_residual else None),
        dense_like(bias),
        None if residual is None else dy.new_empty(dy.shape[-1:] or (1,), dtype=torch.float64),
    ),
)


def _forward(input: Tensor, residual: Tensor, bias: Any, alpha_tensor: Any, alpha: float) -> Any:
    learns_alpha = alpha_tensor is not None and alpha_tensor.requires_grad
    learns_bias = bias is not None and bias.requires_grad
    saved = (residual if learns_alpha else None, bias if learns_bias else None, alpha_tensor)
    scales = residual.requires_grad and (alpha != 1 or alpha_tensor is not None)
    return _add(input, residual, bias, alpha, alpha_tensor), saved, (alpha, scales)


def _backward(dy: Tensor, residual: Any, bias: Any, tensor: Any, alpha: float, scales: bool) -> Any:
    if residual is None and bias is None and not scales:
        return dy, dy, None, None
    scaled, grad_bias, products = _gradients(dy, residual, bias, alpha, tensor, scales)
    return dy, scaled if scales else dy, grad_bias, None if residual is None else products.sum()


def _graph_backward(
    dy: Tensor, residual: Any, bias: Any, tensor: Any, alpha: float, scales: bool
) -> Any:
    scaled = widened(dy) * (alpha if tensor is None else tensor) if scales else dy
    grad_bias = None if bias is None else widened(dy).sum_to_size(bias.shape)
    return dy, scaled, grad_bias, None if residual is None else (widened(dy) * residual).sum()


def _stand_in(
    input: Tensor, residual: Tensor, bias: Any, alpha_tensor: Any, alpha: float
) -> Tensor:
    if alpha_tensor is not None:
        residual = (residual * alpha_tensor).to(residual.dtype)
    total = input.add(residual, alpha=alpha)
    return total if bias is None else total.add_(bias)


_RESIDUAL_BIAS = Op(
    "ResidualBias",
    lambda x, r, b, tensor, a: reference.residual_bias(x, r, b, a if tensor is None else tensor),
    kernel=lambda x, r, b, tensor, alpha: _add(x, r, b, alpha, tensor),
    forward=_forward,
    backward=_backward,
    graph_backward=_graph_backward,
    stand_in=_stand_in,
)


def residual_bias(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None = None,
    output: Tensor | None = None,
    alpha: float | Tensor | None = 1,
) -> Tensor:
    """`input + alpha * residual + bias`, rounded once to the promoted dtype of the two terms.

    Args:
        input, residual: `(..., width)`, of one shape.
        bias: `(width,)`, of any float dtype.
        output: a buffer to fill and return, which may be `input` or `residual`.
        alpha: a number, None for 1, or a tensor of one element, which gets its gradient.
    """
    if needs_detour(input, residual, bias, output, alpha):
        return detour(residual_bias, input, residual, bias, output, alpha)
    input, residual, alpha = checked_terms(_OP, input, residual, alpha)
    if bias is not None:
        checks.check_companion(_OP, "bias", bias, checks.row_shape(_OP, input.shape), input.device)
    alpha_tensor = None
    if isinstance(alpha, Tensor):
        # A copy, so that a buffer that holds alpha can be filled safely. MPS has no float64.
        dtype = torch.float32 if alpha.is_mps else torch.float64
        alpha_tensor, alpha = alpha.to(dtype, copy=True), 1.0
    if output is None:
        return _RESIDUAL_BIAS.run((input, residual, bias, alpha_tensor), (alpha,))

    checks.check_companion(_OP, "output", output, input.shape, input.device)
    if output.dtype is not residual.dtype:
        raise TypeError(f"{_OP}: output must have dtype {residual.dtype}, got {output.dtype}")
    tensors = (input, residual, bias, alpha_tensor, output)
    compiling = torch.compiler.is_compiling()
    is_direct = not (compiling or needs_grad(*tensors)) and use_kernel(*tensors)
    if is_direct and _can_fill_directly(output, input, residual, bias):
        _add_into(output, input, residual, bias, alpha, alpha_tensor)
        torch.autograd.graph.increment_version(output)
        return output
    if needs_grad(alpha_tensor):
        residual = residual.clone()  # alpha's gradient needs it as it was before the filling
    total = _RESIDUAL_BIAS.run((input, residual, bias, alpha_tensor), (alpha,))
    if not compiling and output.grad_fn and torch.is_grad_enabled() and not is_view(output):
        # A reused buffer must not keep the graph of its last use, which is freed by now.
        with suppress(RuntimeError):  # a view that torch did not own up to
            output.detach_()
    return output.copy_(total)


def checked_terms(
    op: str, input: Tensor, residual: Tensor, alpha: float | Tensor | None
) -> tuple[Tensor, Tensor, float | Tensor]:
    """The terms, widened exactly to a pair that has a kernel: alike, or 16 bits and float32.

    Alpha comes back as a float, or as a 0-d tensor on the input's device.
    """
    checks.check_float_tensor(op, "input", input)
    if input.is_nested or getattr(residual, "is_nested", True):
        checks.check_float_tensor(op, "residual", residual)
        raise TypeError(f"{op}: input and residual must be dense tensors, got a nested one")
    checks.check_companion(op, "residual", residual, input.shape, input.device)
    if input.dtype is not residual.dtype:
        dtype = torch.promote_types(input.dtype, residual.dtype)
        input, residual = input if dtype is torch.float32 else input.to(dtype), residual.to(dtype)
    if not isinstance(alpha, Tensor):
        return input, residual, 1.0 if alpha is None else checks.check_number(op, "alpha", alpha)
    if alpha.numel() != 1:
        raise ValueError(f"{op}: alpha must hold one element, got shape {tuple(alpha.shape)}")
    if alpha.is_complex():
        raise TypeError(f"{op}: alpha must be real, got {alpha.dtype}")
    return input, residual, alpha.reshape(()).to(input.device)


def _can_fill_directly(output: Tensor, *sources: Tensor | None) -> bool:
    """The kernel may overwrite a source element by element, but not any other overlap."""
    if not output.is_contiguous() or output.is_inference():
        return False
    memory = output.untyped_storage().data_ptr()
    return all(
        source is None
        or source.untyped_storage().data_ptr() != memory
        or (source.dtype is output.dtype and source.is_set_to(output))
        for source in sources
    )
