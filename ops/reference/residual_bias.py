"""The residual sum in plain torch ops."""

import torch
from torch import Tensor


def residual_sum(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    alpha: float | Tensor,
    keep: Tensor | None,
    compute: torch.dtype,
) -> Tensor:
    """`keep * (input + bias) + alpha * residual`, in the dtype `compute`."""
    x, r = input.to(compute), residual.to(compute)
    b = None if bias is None else bias.to(compute)
    a = alpha.to(compute) if isinstance(alpha, Tensor) else alpha

    def scaled_sum(scale: float | Tensor) -> Tensor:
        if keep is not None:
            return (x * scale if b is None else x * scale + b * scale) * keep + a * (r * scale)
        partial = x * scale + a * (r * scale)
        return partial if b is None else partial + b * scale

    # A partial sum may overflow where the whole does not: such elements are summed scaled down.
    scale = torch.where(scaled_sum(1.0).detach().isfinite(), 1.0, 2.0**-32).to(compute)
    return scaled_sum(scale) / scale


def residual_bias(
    input: Tensor, residual: Tensor, bias: Tensor | None, alpha: float | Tensor
) -> Tensor:
    # Three float32 terms need float64 if their sum is to be rounded once. MPS has no float64.
    wide = input.element_size() > 2 or residual.dtype is torch.float64
    compute = torch.float64 if wide and input.device.type != "mps" else torch.float32
    total = residual_sum(input, residual, bias, alpha, None, compute)
    return total.to(torch.promote_types(input.dtype, residual.dtype))
