"""The pair of kernel ops behind layer_norm and rms_norm."""

import math

from torch import Tensor

from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops.reference._precision import compute_dtype

_ARGUMENTS = "Tensor? weight, Tensor? bias, int dims, float weight_offset, float eps, bool rms"


def statistics_like(input: Tensor, dims: int, rms: bool) -> Tensor:
    count = math.prod(input.shape[:-dims]) * (1 if rms else 2)
    return input.new_empty((count,), dtype=compute_dtype(input.dtype))


def output_like(input: Tensor, widen: bool) -> Tensor | None:
    return dense_like(input, compute_dtype(input.dtype) if widen else None)


norm_forward = define(
    f"norm_forward(Tensor input, {_ARGUMENTS}, bool widen=False) -> (Tensor, Tensor)",
    lambda x, _w, _b, dims, _offset, _eps, rms, widen=False: (
        output_like(x, widen),
        statistics_like(x, dims, rms),
    ),
)
norm_backward = define(
    f"norm_backward(Tensor grad_output, Tensor input, Tensor statistics, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    lambda _dy, x, _statistics, weight, bias, *_: tuple(map(dense_like, (x, weight, bias))),
)
