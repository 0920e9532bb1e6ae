"""The dtypes that the references compute in."""

import torch
from torch import Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


def under_autocast(tensor: Tensor) -> bool:
    # torch 2.11 cannot compile `torch.amp.is_autocast_available`.
    device = "cpu" if tensor.is_cpu else tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)
