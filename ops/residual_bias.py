"""A scaled residual and a bias, added in one pass."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_companion
from fusezoo.ops._core.native import define
from fusezoo.ops._core.paths import apply, needs_grad, use_backward_kernel, use_kernel
from fusezoo.ops._fakes import dense_like
from fusezoo.ops._residual import check_terms, checked_alpha, kernel_terms
from fusezoo.ops.reference import residual_bias as reference
from fusezoo.ops.reference._precision import widened

_TERMS = "Tensor input, Tensor residual, Tensor? bias, float alpha, Tensor? alpha_tensor"


@define(f"residual_bias_forward({_TERMS}) -> Tensor")
def _forward(_input: Tensor, residual: Tensor, *_: Any) -> Tensor | None:
    return dense_like(residual)


@define(f"residual_bias_into(Tensor(a!) output, {_TERMS}) -> ()")
def _forward_into(*_: Any) -> None:
    return None


@define(
    "residual_bias_backward(Tensor grad_output, Tensor? residual, Tensor? bias, float alpha, "
    "Tensor? alpha_tensor, bool want_residual) -> (Tensor, Tensor, Tensor)"
)
def _backward(
    dy: Tensor, residual: Tensor | None, bias: Tensor | None, _a: float, _t: object, want: bool
) -> tuple[Tensor | None, ...]:
    by_column = dy.new_empty(dy.shape[-1:] or (1,), dtype=torch.float64)
    return (
        dense_like(dy if want else None),
        dense_like(bias),
        None if residual is None else by_column,
    )


class _ResidualBias(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor,
        bias: Tensor | None,
        alpha: float,
        alpha_tensor: Tensor | None,
    ) -> Any:
        learns_alpha = alpha_tensor is not None and alpha_tensor.requires_grad
        learns_bias = bias is not None and bias.requires_grad
        ctx.save_for_backward(
            residual if learns_alpha else None, bias if learns_bias else None, alpha_tensor
        )
        ctx.alpha = alpha
        ctx.scales = residual.requires_grad and (alpha != 1 or alpha_tensor is not None)
        return _forward(input, residual, bias, alpha, alpha_tensor)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        residual, bias, alpha_tensor = ctx.saved_tensors
        if residual is None and bias is None and not ctx.scales:
            return dy, dy, None, None, None
        if use_backward_kernel(dy):
            scaled, grad_bias, products = _backward(
                dy, residual, bias, ctx.alpha, alpha_tensor, ctx.scales
            )
        else:
            wide = widened(dy)
            scaled = wide * (ctx.alpha if alpha_tensor is None else alpha_tensor)
            grad_bias = None if bias is None else wide.sum_to_size(bias.shape)
            products = None if residual is None else wide * residual
        grad_alpha = None if residual is None else products.sum()
        return dy, scaled if ctx.scales else dy, grad_bias, None, grad_alpha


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
    check_terms("residual_bias", input, residual, bias)
    alpha = checked_alpha("residual_bias", alpha, input)
    if output is None:
        return _sum(input, residual, bias, alpha)
    _check_output(output, input, residual)
    alpha_tensor = alpha if isinstance(alpha, Tensor) else None
    others = (residual, bias, alpha_tensor, output)
    compiling = torch.compiler.is_compiling()
    if needs_grad(input, *others) or compiling or not use_kernel(input, *others):
        # Alpha's gradient needs the residual as it was before the buffer is filled.
        total = _sum(input, residual.clone() if needs_grad(alpha_tensor) else residual, bias, alpha)
        if not compiling and output.grad_fn and torch.is_grad_enabled() and not output._is_view():
            # A reused buffer must not keep the graph of its last use, which is freed by now.
            output.detach_()
        return output.copy_(total)
    if not _can_fill_directly(output, input, residual, bias):
        return output.copy_(_sum(input, residual, bias, alpha))
    _forward_into(output, *kernel_terms(input, residual), bias, *_kernel_alpha(alpha))
    torch.autograd.graph.increment_version(output)
    return output


def _kernel_alpha(alpha: float | Tensor) -> tuple[float, Tensor | None]:
    # A copy, so that a buffer that holds alpha can be filled safely.
    return (1.0, alpha.to(torch.float64, copy=True)) if isinstance(alpha, Tensor) else (alpha, None)


def _sum(input: Tensor, residual: Tensor, bias: Tensor | None, alpha: float | Tensor) -> Tensor:
    alpha_tensor = alpha if isinstance(alpha, Tensor) else None
    if not use_kernel(input, residual, bias, alpha_tensor):
        return reference.residual_bias(input, residual, bias, alpha)
    args = (*kernel_terms(input, residual), bias, *_kernel_alpha(alpha))
    tracked = needs_grad(input, residual, bias, alpha_tensor)
    total: Tensor = apply(_ResidualBias, *args) if tracked else _forward(*args)
    return total


def _check_output(output: Tensor, input: Tensor, residual: Tensor) -> None:
    check_companion("residual_bias", "output", output, input.shape, input)
    dtype = torch.promote_types(input.dtype, residual.dtype)
    if output.dtype is not dtype:
        raise TypeError(f"residual_bias: output must have dtype {dtype}, got {output.dtype}")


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
