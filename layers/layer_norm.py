"""LayerNorm on the fused kernel."""

from torch import Tensor, nn

from fusezoo.ops import layer_norm


class FusedLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, with the same arguments, defaults and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
