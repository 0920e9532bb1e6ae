"""LayerNorm on the fused kernel."""

import torch
from torch import Tensor, nn

from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._stock import lacks_kernels, original, refuse_script, run_as
from fusezoo.ops import layer_norm

_TORCH_FORWARD = original(nn.LayerNorm)


class FusedLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, with the same arguments, defaults and state dict."""

    # `swap` changes a module's class, and runs no constructor.
    _was_swapped = True
    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self._was_swapped = False

    def forward(self, input: Tensor) -> Tensor:
        if self._was_swapped and (
            lacks_kernels(input)
            or not as_in_forward(nn.LayerNorm.forward is _TORCH_FORWARD, self, "unpatched")
        ):
            return run_as(nn.LayerNorm, self, input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
