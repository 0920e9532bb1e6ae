"""Bias, dropout, residual sum and norm in plain torch ops."""

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import compute_dtype
from fusezoo.ops.reference.norm import norm
from fusezoo.ops.reference.residual_bias import residual_sum


def residual_norm(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    norm_bias: Tensor | None,
    keep: Tensor | None,
    alpha: float | Tensor,
    eps: float,
    rms: bool,
) -> tuple[Tensor, Tensor]:
    """`keep` holds dropout's factor for each element."""
    dtype = torch.promote_types(input.dtype, residual.dtype)
    wide = residual_sum(input, residual, bias, alpha, keep, compute_dtype(dtype))
    total = wide.to(dtype)
    if dtype is not wide.dtype:
        # The norm sees the sum as it is stored, but its gradient is not rounded on the way back.
        wide = wide + (total - wide).detach()
    return norm(wide, weight, norm_bias, 1, 0.0, eps, rms).to(dtype), total
