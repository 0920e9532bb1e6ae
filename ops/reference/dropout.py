"""Dropout in plain torch ops, with the same mask for a seed as the kernels."""

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import compute_dtype

_LOW = 0xFFFFFFFF


def philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Philox4x32-10, on 32-bit words held in int64. A product may wrap, which keeps its bits."""
    x0, x1, x2, x3 = counter
    key0, key1 = seed & _LOW, (seed >> 32) & _LOW
    for _ in range(10):
        first, second = x0 * 0xD2511F53, x2 * 0xCD9E8D57
        x0, x1 = ((second >> 32) ^ x1 ^ key0) & _LOW, second & _LOW
        x2, x3 = ((first >> 32) ^ x3 ^ key1) & _LOW, first & _LOW
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [x0, x1, x2, x3]


def draw_mask(numel: int, seed: Tensor, p: float) -> Tensor:
    """Words of 32 keep bits. An element's random number has one bit in each of 32 planes."""
    threshold = min(int(p * 2**32), _LOW)
    index = torch.arange((numel + 31) // 32, device=seed.device)
    draws = torch.arange(8, device=seed.device).unsqueeze(1)
    zeros = torch.zeros_like(index + draws)
    planes = philox([zeros + (index & _LOW), zeros + (index >> 32), zeros + draws, zeros], seed)
    # From the lowest bit up: is the number so far at least the threshold so far?
    kept = zeros[0] + _LOW
    for place in range(32):
        draw, word = divmod(31 - place, 4)
        plane = planes[word][draw]
        kept = kept & plane if threshold >> place & 1 else kept | plane
    return kept.to(torch.int32)


def keep_factors(mask: Tensor, like: Tensor, p: float) -> Tensor:
    """What dropout multiplies each element of `like` by."""
    bits = (mask.unsqueeze(-1) >> torch.arange(32, device=mask.device, dtype=mask.dtype)) & 1
    kept = bits.flatten()[: like.numel()].reshape(like.shape)
    return kept.to(compute_dtype(like.dtype)) * (1 / (1 - p) if p < 1 else 0.0)
