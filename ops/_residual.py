"""The terms of a residual sum, as residual_bias and residual_norm both take them."""

import torch
from torch import Tensor

from fusezoo.ops._core.checks import (
    check_column_parameter,
    check_companion,
    check_float_tensor,
    check_number,
)


def check_terms(op: str, input: Tensor, residual: Tensor, bias: Tensor | None) -> None:
    check_float_tensor(op, "input", input)
    check_float_tensor(op, "residual", residual)
    if input.is_nested or residual.is_nested:
        raise TypeError(f"{op}: input and residual must be dense tensors, got a nested one")
    check_companion(op, "residual", residual, input.shape, input)
    check_column_parameter(op, "bias", bias, input)


def checked_alpha(op: str, alpha: float | Tensor | None, input: Tensor) -> float | Tensor:
    """Gives a float, or a 0-d tensor on the input's device."""
    if not isinstance(alpha, Tensor):
        return 1.0 if alpha is None else check_number(op, "alpha", alpha)
    if alpha.numel() != 1:
        raise ValueError(f"{op}: alpha must hold one element, got shape {tuple(alpha.shape)}")
    if alpha.is_complex():
        raise TypeError(f"{op}: alpha must be real, got {alpha.dtype}")
    return alpha.reshape(()).to(input.device)


def kernel_terms(input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Widens the terms, exactly, to a pair that has a kernel: alike, or 16 bits and float32."""
    if input.dtype is residual.dtype:
        return input, residual
    dtype = torch.promote_types(input.dtype, residual.dtype)
    return input if dtype is torch.float32 else input.to(dtype), residual.to(dtype)
