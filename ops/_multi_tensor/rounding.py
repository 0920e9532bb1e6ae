"""Stochastic rounding to bfloat16 in plain torch, with the bits of csrc/multi_tensor/rounding.h."""

from typing import TypeVar

import torch
from torch import Tensor

_Words = TypeVar("_Words", int, Tensor)

_WORD = 0xFFFFFFFF
_LARGEST_BFLOAT16 = 0x7F7F0000


def _scrambled(bits: _Words) -> _Words:
    """MurmurHash3's finalizer. Each factor is taken less 2^32, so that products fit in int64."""
    bits = bits & _WORD
    bits = (bits ^ bits >> 16) * (0x85EBCA6B - 2**32) & _WORD
    bits = (bits ^ bits >> 13) * (0xC2B2AE35 - 2**32) & _WORD
    return bits ^ bits >> 16


def first_stream(seed: int) -> int:
    """Parameter i draws from this stream plus i. Seeds that are close share none."""
    return _scrambled(_scrambled(seed >> 32) + seed)


def random_bits(stream: int, steps: Tensor, like: Tensor) -> Tensor:
    """32 bits for each element of a tensor, in one step."""
    key = _scrambled(steps.long() + _scrambled(stream))
    return _scrambled(torch.arange(like.numel(), device=like.device) + key).view(like.shape)


def rounded_stochastically(values: Tensor, random: Tensor, tensor: int) -> Tensor:
    """float32 values that bfloat16 holds exactly. `tensor` is 0 for weights, 1 on for states."""
    drawn = random >> 16 if tensor == 0 else random if tensor == 1 else random ^ random >> 16
    bits = values.float().view(torch.int32)
    carry = (drawn & 0xFFFF).int().where(bits & 0x7FFFFFFF < _LARGEST_BFLOAT16, 0)
    return (bits + carry & -0x10000).view(torch.float32)
