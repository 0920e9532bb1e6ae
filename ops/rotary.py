"""Rotary positions."""

from torch import Tensor

from fusezoo.ops.reference import rotary as reference


def rotary(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    return reference.rotary(input, cos, sin, interleaved, False)
