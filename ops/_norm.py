"""What layer_norm and rms_norm share: one pair of kernels, and the way to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_companion, check_float_tensor
from fusezoo.ops._core.layouts import map_rows
from fusezoo.ops._core.paths import (
    apply,
    needs_grad,
    reference_gradients,
    use_backward_kernel,
    use_kernel,
)
from fusezoo.ops._norm_graph import differentiable_gradients, is_ordinary
from fusezoo.ops._norm_kernels import norm_backward, norm_forward
from fusezoo.ops.reference import norm as reference


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        settings: tuple[int, float, float, bool],
    ) -> Any:
        output, statistics = norm_forward(input, weight, bias, *settings)
        ctx.save_for_backward(input, statistics, weight, bias)
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, statistics, weight, bias = ctx.saved_tensors
        if use_backward_kernel(grad_output):
            return *norm_backward(grad_output, input, statistics, weight, bias, *ctx.settings), None
        if is_ordinary(grad_output, statistics, ctx.settings[0]):
            return *differentiable_gradients(grad_output, input, weight, bias, *ctx.settings), None
        grads = reference_gradients(
            reference.norm, (input, weight, bias), ctx.settings, grad_output
        )
        return *grads, None


def _autocast_devices(op: str) -> tuple[str, ...]:
    keys = {"cpu": "CPU", "cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}
    listed = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(name for name, key in keys.items() if listed(f"aten::{op}", f"Autocast{key}"))


# Where autocast runs torch's own norm in float32. It differs by device and torch version.
_FLOAT32_UNDER_AUTOCAST = {op: _autocast_devices(op) for op in ("layer_norm", "rms_norm")}


def autocast_widens(op: str, tensor: Tensor) -> bool:
    """Whether torch's `op` would give float32 for this 16-bit tensor just now."""
    if tensor.element_size() != 2:
        return False
    device = tensor.device.type
    return device in _FLOAT32_UNDER_AUTOCAST[op] and torch.is_autocast_enabled(device)


def norm(
    op: str,
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    weight_offset: float,
    eps: float,
) -> Tensor:
    check_float_tensor(op, "input", input)
    if input.is_nested:
        return map_rows(
            lambda rows: norm(op, rows, normalized_shape, weight, bias, weight_offset, eps), input
        )
    shape = _checked_shape(op, input, normalized_shape)
    check_companion(op, "weight", weight, shape, input)
    check_companion(op, "bias", bias, shape, input)
    if autocast_widens(op, input):
        input = input.float()
    settings = (len(shape), weight_offset, eps, op == "rms_norm")
    if not use_kernel(input, weight, bias):
        return reference.norm(input, weight, bias, *settings)
    output: Tensor = (
        apply(_Norm, input, weight, bias, settings)
        if needs_grad(input, weight, bias)
        else norm_forward(input, weight, bias, *settings)[0]
    )
    return output


def _checked_shape(op: str, input: Tensor, given: int | Sequence[int]) -> tuple[int, ...]:
    shape: Any = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if shape and input.shape[-len(shape) :] == shape:
        return shape  # type: ignore[no-any-return]
    if not all(isinstance(size, (int, torch.SymInt)) for size in shape):
        raise TypeError(f"{op}: normalized_shape must be an int or a tuple of ints, got {given!r}")
    raise ValueError(
        f"{op}: normalized_shape must be the last one or more dimensions of the input's shape "
        f"{tuple(input.shape)}, got {shape}"
    )
