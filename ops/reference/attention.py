"""Attention in plain torch ops. Its memory is quadratic in the length."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import under_autocast, widened


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    """Aligned at the top left, as torch's is."""
    shape = query.shape[-2], key.shape[-2]
    return torch.ones(shape, dtype=torch.bool, device=query.device).tril()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    keep_factors: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """On `(batch, heads, rows, width)`. `keep_factors(weights)` is what dropout multiplies by."""
    if key.shape[1] != query.shape[1]:
        group = query.shape[1] // key.shape[1]
        key, value = (widened(tensor).repeat_interleave(group, 1) for tensor in (key, value))
    with (
        torch.autocast(query.device.type, enabled=False) if under_autocast(query) else nullcontext()
    ):
        factor = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
        scores = (widened(query) * factor) @ widened(key).mT
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, -torch.inf)
        elif mask is not None:
            scores = (scores + mask).to(scores.dtype)
        if causal:
            scores = scores.masked_fill(~causal_mask(query, key), -torch.inf)
        is_blind = (scores == -torch.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
        if keep_factors is not None:
            weights = weights * keep_factors(weights)
        return (weights @ widened(value)).to(query.dtype)
