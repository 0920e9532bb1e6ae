"""The linear layer of every fused model."""

from torch import Tensor, nn

from fusezoo.ops._matmul import fastest_linear


class FastLinear(nn.Linear):
    """nn.Linear on whichever matrix library is fastest on this processor."""

    def forward(self, input: Tensor) -> Tensor:
        return fastest_linear(input, self.weight, self.bias)
