"""The gates of a gated MLP."""

from torch import Tensor
from torch.nn.functional import gelu, silu


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return gelu(gate, approximate=approximate) * up
