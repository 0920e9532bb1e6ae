"""The gates of a gated MLP."""

from torch import Tensor, nn

from fusezoo.ops import geglu, swiglu
from fusezoo.ops._core.checks import check_choice


class SwiGLU(nn.Module):
    """`silu(gate) * up`. Given one tensor, its last dimension holds `gate` and then `up`."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return swiglu(*gate.chunk(2, -1)) if up is None else swiglu(gate, up)


class GeGLU(nn.Module):
    """`gelu(gate) * up`. Given one tensor, its last dimension holds `gate` and then `up`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        check_choice("GeGLU", "approximate", approximate, ("none", "tanh"))
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            gate, up = gate.chunk(2, -1)
        return geglu(gate, up, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
