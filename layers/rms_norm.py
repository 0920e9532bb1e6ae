"""RMSNorm on the fused kernel."""

import torch
from torch import Tensor, nn

from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._stock import lacks_kernels, original, refuse_script, run_as
from fusezoo.ops import rms_norm
from fusezoo.ops._core.checks import check_number

_TORCH_FORWARD = original(nn.RMSNorm)


class FusedRMSNorm(nn.RMSNorm):
    """`nn.RMSNorm`, with the same arguments, defaults and state dict.

    It scales by `weight_offset + weight`, and the weight starts so that this is 1.
    """

    weight_offset: float = 0.0
    __prepare_scriptable__ = refuse_script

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
        # `swap` changes a module's class, and runs no constructor.
        if "weight_offset" not in self.__dict__ and (
            lacks_kernels(x)
            or not as_in_forward(nn.RMSNorm.forward is _TORCH_FORWARD, self, "unpatched")
            or _has_channels_last(x)
        ):
            return run_as(nn.RMSNorm, self, x)
        shape = self.normalized_shape
        return rms_norm(x, shape, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        return super().extra_repr() + offset


def _has_channels_last(input: Tensor) -> bool:
    """The one layout that torch's op keeps, and the kernel does not."""
    is_image = input.dim() > 3 and not (input.is_nested or input.is_contiguous())
    return is_image and input.stride(1) <= input.stride(-1)
