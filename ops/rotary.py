"""Rotary positions."""

from torch import Tensor


def rotary(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    raise NotImplementedError
