"""RMSNorm on the fused kernel."""

import torch
from torch import Tensor, nn

from fusezoo.ops import rms_norm
from fusezoo.ops._core.checks import check_number


class FusedRMSNorm(nn.RMSNorm):
    """`nn.RMSNorm`, with the same arguments, defaults and state dict.

    It scales by `weight_offset + weight`, and the weight starts so that this is 1.
    """

    weight_offset: float = 0.0

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.weight_offset = check_number("FusedRMSNorm", "weight_offset", weight_offset)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        shape = self.normalized_shape
        return rms_norm(x, shape, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        return super().extra_repr() + offset
