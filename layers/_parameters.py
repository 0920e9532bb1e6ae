"""Parameters that a layer may or may not have."""

import torch
from torch import nn


def column_parameter(
    wanted: bool, width: int, device: torch.device | str | None, dtype: torch.dtype | None
) -> nn.Parameter | None:
    """An uninitialised `(width,)` parameter, or None."""
    return nn.Parameter(torch.empty(width, device=device, dtype=dtype)) if wanted else None


def fill(parameter: torch.Tensor | None, value: float) -> None:
    if parameter is not None:
        nn.init.constant_(parameter, value)
