"""How far the outputs and gradients of one run are from those of another."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

Results = dict[str, Tensor]


def relative_errors(actual: Results, expected: Results) -> dict[str, float]:
    # Some gradients are zero in exact arithmetic (an attention's key bias) and pure noise in
    # floats, so each is measured against at least a small share of the typical gradient.
    sizes = [_rms(_finite(t)) for name, t in expected.items() if name.startswith("gradient")]
    floor = 1e-2 * statistics.median(sizes) if sizes else 0.0
    return {
        name: _error(actual.get(name), expected.get(name), floor * name.startswith("gradient"))
        for name in expected | actual
    }


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None or _form(actual) != _form(expected):
        return math.inf
    actual, expected = _dense(actual), _dense(expected)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = _rms(torch.where(same, 0, actual - expected))
    if not math.isfinite(difference):
        return math.inf
    return difference / max(_rms(_finite(expected)), floor, 1e-30)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32))


def _finite(tensor: Tensor) -> Tensor:
    return _dense(tensor).nan_to_num(0.0, 0.0, 0.0)


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(max(tensor.numel(), 1))
