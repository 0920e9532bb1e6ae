"""A residual connection with a bias."""

import torch
from torch import Tensor, nn

from fusezoo.layers._parameters import column_parameter, fill
from fusezoo.ops import residual_bias
from fusezoo.ops._core.checks import check_number, check_size


class ResidualBias(nn.Module):
    """`input + alpha * residual + bias`, with a learned bias that starts at zero.

    A tensor `alpha` is learned too: a Parameter is used as it is, and another tensor is copied.
    """

    bias: Tensor | None
    alpha: float | Tensor

    def __init__(
        self,
        hidden_size: int,
        alpha: float | Tensor | None = 1.0,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("ResidualBias", "hidden_size", hidden_size)
        self.hidden_size = hidden_size
        if not isinstance(alpha, Tensor):
            self.alpha = 1.0 if alpha is None else check_number("ResidualBias", "alpha", alpha)
        elif alpha.numel() != 1 or not alpha.is_floating_point():
            raise ValueError(
                "ResidualBias: a tensor alpha must hold one float, "
                f"got {alpha.dtype} of shape {tuple(alpha.shape)}"
            )
        elif isinstance(alpha, nn.Parameter):
            self.alpha = alpha
        else:
            self.alpha = nn.Parameter(alpha.detach().to(device=device, dtype=dtype, copy=True))
        self.register_parameter("bias", column_parameter(bias, hidden_size, device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill(self.bias, 0)

    def forward(self, input: Tensor, residual: Tensor, output: Tensor | None = None) -> Tensor:
        return residual_bias(input, residual, self.bias, output, self.alpha)

    def extra_repr(self) -> str:
        alpha = "learned" if isinstance(self.alpha, Tensor) else self.alpha
        return f"{self.hidden_size}, alpha={alpha}, bias={self.bias is not None}"
