"""The outputs of kernels, as shapes and dtypes only, for torch.compile."""

import math

import torch
from torch import Tensor

from fusezoo.ops.reference._precision import compute_dtype


def dense_like(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape, dtype=dtype)


def statistics_like(input: Tensor, dims: int, rms: bool) -> Tensor:
    count = math.prod(input.shape[:-dims]) * (1 if rms else 2)
    return input.new_empty((count,), dtype=compute_dtype(input.dtype))
