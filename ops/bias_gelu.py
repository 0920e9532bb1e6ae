"""A bias and GELU in one pass."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_choice, check_column_parameter, check_float_tensor
from fusezoo.ops._core.layouts import in_memory_order, is_permuted, map_rows
from fusezoo.ops._core.native import define
from fusezoo.ops._core.paths import (
    apply,
    needs_grad,
    reference_gradients,
    use_backward_kernel,
    use_kernel,
)
from fusezoo.ops._fakes import dense_like
from fusezoo.ops.reference import bias_gelu as reference


@define("bias_gelu_forward(Tensor input, Tensor? bias, bool tanh_form) -> Tensor")
def _forward(input: Tensor, *_: Any) -> Tensor | None:
    return dense_like(input)


@define(
    "bias_gelu_backward(Tensor grad_output, Tensor input, Tensor? bias, bool tanh_form)"
    " -> (Tensor, Tensor)"
)
def _backward(_dy: Tensor, input: Tensor, bias: Tensor | None, *_: Any) -> tuple[Any, ...]:
    return dense_like(input), dense_like(bias)


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, tanh_form: bool) -> Any:
        ctx.save_for_backward(input, bias)
        ctx.tanh_form = tanh_form
        return _forward(input, bias, tanh_form)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if use_backward_kernel(grad_output):
            return *_backward(grad_output, *saved, ctx.tanh_form), None
        return *reference_gradients(reference.bias_gelu, saved, (ctx.tanh_form,), grad_output), None


def bias_gelu(input: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    """`gelu(input + bias)`.

    Args:
        input: `(..., width)`. The output has its shape and dtype.
        bias: `(width,)`, of any float dtype.
        approximate: "none" for the exact form, or "tanh".
    """
    check_float_tensor("bias_gelu", "input", input)
    check_choice("bias_gelu", "approximate", approximate, ("none", "tanh"))
    if input.is_nested:
        return map_rows(lambda rows: bias_gelu(rows, bias, approximate), input)
    check_column_parameter("bias_gelu", "bias", bias, input)
    args = (input, bias, approximate == "tanh")
    if not use_kernel(input, bias):
        return reference.bias_gelu(*args)
    if bias is None and is_permuted(input):
        return in_memory_order(lambda dense: bias_gelu(dense, None, approximate), input)
    output: Tensor = apply(_BiasGelu, *args) if needs_grad(input, bias) else _forward(*args)
    return output
