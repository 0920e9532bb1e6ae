"""Bias and GELU in plain torch ops."""

import math

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import widened

# Past this, the gate is exactly 0 or 1 in float64.
_SATURATED = 40.0


def bias_gelu(input: Tensor, bias: Tensor | None, tanh_form: bool) -> Tensor:
    x = widened(input)
    if bias is not None:
        x = x + bias.to(x.dtype)
    # Clamping keeps x^3 finite and infinities from meeting zeros, in every derivative. erfc and
    # sigmoid, unlike 1 + erf and 1 + tanh, do not cancel for negative x.
    inner = x.clamp(-_SATURATED, _SATURATED)
    if tanh_form:
        gate = torch.sigmoid(math.sqrt(8 / math.pi) * (inner + 0.044715 * inner**3))
    else:
        gate = torch.erfc(inner * -math.sqrt(0.5)) / 2
    return torch.where(x > _SATURATED, x, inner * gate).to(input.dtype)
