"""The dtypes that the references compute in."""

import torch
from torch import Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))
