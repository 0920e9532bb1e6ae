"""The end of one transformer branch and the norm that follows it."""

import torch
from torch import Tensor, nn

from fusezoo.layers._parameters import column_parameter, fill
from fusezoo.ops import residual_norm
from fusezoo.ops._core.checks import check_choice, check_number, check_size


class ResidualNorm(nn.Module):
    """Returns `(norm(s), s)`, where `s = dropout(input + bias) + alpha * residual`.

    `bias` stands in for that of the Linear before it. `weight` and, for LayerNorm, `norm_bias`
    are the norm's.
    """

    bias: Tensor | None
    weight: Tensor | None
    norm_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        alpha: float = 1.0,
        bias: bool = True,
        *,
        p: float = 0.0,
        eps: float = 1e-5,
        kind: str = "layer",
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("ResidualNorm", "hidden_size", hidden_size)
        check_choice("ResidualNorm", "kind", kind, ("layer", "rms"))
        self.hidden_size, self.kind = hidden_size, kind
        self.alpha = check_number("ResidualNorm", "alpha", alpha)
        self.p = check_number("ResidualNorm", "p", p, 0.0, 1.0)
        self.eps = check_number("ResidualNorm", "eps", eps, 0.0)
        shifts = elementwise_affine and kind == "layer"
        for name, wanted in (("bias", bias), ("weight", elementwise_affine), ("norm_bias", shifts)):
            self.register_parameter(name, column_parameter(wanted, hidden_size, device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill(self.bias, 0)
        fill(self.weight, 1)
        fill(self.norm_bias, 0)

    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return residual_norm(
            input,
            residual,
            self.bias,
            self.weight,
            self.norm_bias,
            alpha=self.alpha,
            p=self.p,
            training=self.training,
            eps=self.eps,
            kind=self.kind,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, alpha={self.alpha}, bias={self.bias is not None}, p={self.p}, "
            f"eps={self.eps}, kind={self.kind!r}"
        )
