"""GELU with the bias of the Linear before it."""

import torch
from torch import Tensor, nn

from fusezoo.layers._parameters import column_parameter, fill
from fusezoo.ops import bias_gelu
from fusezoo.ops._core.checks import check_choice, check_size


class BiasGELU(nn.Module):
    """`gelu(input + bias)`, with a learned bias that starts at zero.

    Without a `hidden_size`, or with `bias=False`, it is a plain GELU.
    """

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int | None = None,
        approximate: str = "none",
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if hidden_size is not None:
            check_size("BiasGELU", "hidden_size", hidden_size)
        check_choice("BiasGELU", "approximate", approximate, ("none", "tanh"))
        self.hidden_size, self.approximate = hidden_size, approximate
        wanted = bias and hidden_size is not None
        self.register_parameter("bias", column_parameter(wanted, hidden_size or 0, device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill(self.bias, 0)

    def forward(self, input: Tensor) -> Tensor:
        return bias_gelu(input, self.bias, self.approximate)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, approximate={self.approximate!r}, bias={self.bias is not None}"
