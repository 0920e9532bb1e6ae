"""Rotary positions in plain torch ops."""

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import widened


def rotary(
    input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, per_feature: bool, transposed: bool
) -> Tensor:
    """The tables have a column for each pair of features or, if `per_feature`, for each feature.

    The `transposed` map turns the other way, and gives the gradient.
    """
    x = widened(input)
    width = cos.shape[-1] * (1 if per_feature else 2)
    a, b = _members(x[..., :width], interleaved)
    (cos_a, cos_b), (sin_a, sin_b) = (
        _members(table, interleaved) if per_feature else (table, table)
        for table in (cos.to(x.dtype), sin.to(x.dtype))
    )
    if transposed:
        sin_a, sin_b = -sin_b, -sin_a
    pair = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    parts = (torch.stack(pair, -1).flatten(-2),) if interleaved else pair
    return torch.cat([*parts, x[..., width:]], -1).to(input.dtype)


def _members(features: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return features[..., 0::2], features[..., 1::2]
    half = features.shape[-1] // 2
    return features[..., :half], features[..., half:]
