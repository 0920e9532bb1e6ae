"""The gates of a gated MLP."""

from torch import Tensor, nn
from torch.fx import Proxy

from fusezoo.ops import geglu, swiglu
from fusezoo.ops._core.checks import check_float_tensor
from fusezoo.ops.gates import gated_halves, gelu_form
from fusezoo.ops.reference.gates import SILU


class SwiGLU(nn.Module):
    """`silu(gate) * up`. Given one tensor, its last dimension holds `gate` and then `up`."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return _of_halves("SwiGLU", gate, SILU) if up is None else swiglu(gate, up)


class GeGLU(nn.Module):
    """`gelu(gate) * up`. Given one tensor, its last dimension holds `gate` and then `up`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        gelu_form("GeGLU", approximate)
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None:
            return _of_halves("GeGLU", gate, gelu_form("GeGLU", self.approximate))
        return geglu(gate, up, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


def _of_halves(name: str, joint: Tensor, activation: int) -> Tensor:
    if not isinstance(joint, Proxy):
        check_float_tensor(name, "gate", joint)
        if not joint.dim() or joint.size(-1) % 2:
            raise ValueError(
                f"{name}: without up, gate holds both halves and its last dimension must be even, "
                f"got shape {tuple(joint.shape)}"
            )
    return gated_halves(joint, activation)
