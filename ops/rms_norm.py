"""Root-mean-square normalization."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_number
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops._norm import norm


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`input / sqrt(mean(input^2) + eps) * (weight_offset + weight)` over the last dimensions.

    Args:
        input: `(..., *normalized_shape)`. The output has its shape and dtype.
        weight: `normalized_shape`, of any float dtype. Without it nothing is scaled.
        eps: by default, as in torch, the machine epsilon of float32, or of float64 for that dtype.
        weight_offset: 1 for zero-centred weights. It is added in float32 or wider.
    """
    if needs_detour(input, weight):
        return detour(rms_norm, input, normalized_shape, weight, eps, weight_offset=weight_offset)
    if eps is None:
        eps = 2.0**-52 if getattr(input, "dtype", None) is torch.float64 else 2.0**-23
    eps = check_number("rms_norm", "eps", eps, 0.0)
    weight_offset = check_number("rms_norm", "weight_offset", weight_offset)
    return norm("rms_norm", input, normalized_shape, weight, None, weight_offset, eps)
