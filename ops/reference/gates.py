"""The gates of a gated MLP in plain torch ops."""

import torch
from torch import Tensor

from fusezoo.ops._core.private import is_exporting
from fusezoo.ops.reference._precision import compute_dtype
from fusezoo.ops.reference.bias_gelu import bias_gelu

SILU, GELU, GELU_TANH = range(3)

# Past this, the sigmoid is exactly 0 or 1 in float64.
_SATURATED = 750.0


def halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    """Without `up`, each row of `gate` holds the gate and then up."""
    if up is None:
        gate, up = gate.chunk(2, -1)
    return gate, up


def gated(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    gate, up = halves(gate, up)
    # In float32, the activation may underflow and dy * up overflow where the results do not.
    # Exported graphs and MPS have to do without float64.
    narrow = gate.dtype == torch.float16 or gate.is_mps or is_exporting()
    x = gate.to(compute_dtype(gate.dtype) if narrow else torch.float64)
    activated = _silu(x) if activation == SILU else bias_gelu(x, None, activation == GELU_TANH)
    return (activated * up.to(x.dtype)).to(gate.dtype)


def _silu(x: Tensor) -> Tensor:
    # Clamping keeps infinities from meeting zeros, in every derivative.
    inner = x.clamp(-_SATURATED, _SATURATED)
    return torch.where(x > _SATURATED, x, inner * inner.sigmoid())
