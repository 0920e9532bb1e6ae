"""LayerNorm and RMSNorm as explicit formulas, safe from overflow and cancellation."""

import math

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import widened


def _normalized(x: Tensor, dims: int, eps: float, rms: bool) -> Tensor:
    # The result depends on neither `shift` nor `size`, so as constants they leave every derivative
    # as it is. They bring the row into [-2, 2] without a data-dependent branch.
    axes = tuple(range(-dims, 0))
    fixed = x.detach()
    floor = math.sqrt(eps)
    smallest = max(floor, torch.finfo(x.dtype).tiny)
    if rms:
        size = fixed.abs().amax(axes, keepdim=True).clamp(min=smallest)
        centred = x / size
    else:
        low, high = fixed.amin(axes, keepdim=True), fixed.amax(axes, keepdim=True)
        # Halves keep the difference of two finite numbers finite.
        shift = (fixed / math.prod(x.shape[-dims:])).sum(axes, keepdim=True)
        shift = shift.minimum(high).maximum(low) / 2
        size = (high / 2 - low / 2).clamp(min=smallest)
        scaled = (x / 2 - shift) / size
        centred = scaled - scaled.mean(axes, keepdim=True)
        floor /= 2
    variance = centred.square().mean(axes, keepdim=True)
    return centred * (variance + (floor / size).square()).rsqrt()


def norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    weight_offset: float,
    eps: float,
    rms: bool,
) -> Tensor:
    """Normalizes over the last `dims` dimensions."""
    x = widened(input)
    # amax refuses empty rows.
    y = x.clone() if 0 in x.shape[-dims:] else _normalized(x, dims, eps, rms)
    if weight is not None:
        scale = weight.to(x.dtype)
        y = y * (scale + weight_offset if weight_offset else scale)
    if bias is not None:
        y = y + bias.to(x.dtype)
    return y.to(input.dtype).contiguous()  # as the kernels and torch leave it
