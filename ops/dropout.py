"""Dropout that saves one bit an element."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_float_tensor, check_number
from fusezoo.ops._core.layouts import in_memory_order, is_permuted, map_rows
from fusezoo.ops._core.native import define
from fusezoo.ops._core.paths import apply, needs_grad, use_backward_kernel, use_kernel
from fusezoo.ops._fakes import dense_like
from fusezoo.ops._masks import draw_mask, reference_factors
from fusezoo.ops.reference.dropout import keep_factors


@define("dropout_apply(Tensor input, Tensor mask, float p) -> Tensor")
def _apply_mask(input: Tensor, _mask: Tensor, _p: float) -> Tensor | None:
    return dense_like(input)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor, p: float) -> Any:
        ctx.save_for_backward(mask)
        ctx.p = p
        return _apply_mask(input, mask, p)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        if use_backward_kernel(grad_output):
            return _apply_mask(grad_output, mask, ctx.p), None, None
        return grad_output * keep_factors(mask, grad_output, ctx.p), None, None


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    The mask follows from torch's generator, but is not the one that torch's dropout would draw.
    With `training=False` or `p=0`, `input` itself is returned.
    """
    check_float_tensor("dropout", "input", input)
    p = check_number("dropout", "p", p, 0.0, 1.0)
    if not training or p == 0:
        return input
    if input.is_nested:
        return map_rows(lambda rows: dropout(rows, p), input)
    if is_permuted(input):
        return in_memory_order(lambda dense: dropout(dense, p), input)
    if not use_kernel(input):
        return (input * reference_factors(input, p)).to(input.dtype)
    mask = draw_mask(input, p)
    output: Tensor = (
        apply(_Dropout, input, mask, p) if needs_grad(input) else _apply_mask(input, mask, p)
    )
    return output
