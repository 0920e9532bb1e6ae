"""Dropout on the fused kernel."""

from torch import Tensor, nn

from fusezoo.ops import dropout


class FusedDropout(nn.Dropout):
    """`nn.Dropout`, saving one bit an element. Its masks differ from torch's for the same seed."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input  # of any dtype, as torch allows
        output = dropout(input, self.p)
        return input.copy_(output) if self.inplace else output
