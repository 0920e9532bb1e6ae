"""The Llama block on fusezoo's kernels: between two matrix products there is one pass at most."""

from torch import Tensor, nn

from fusezoo import ops
from fusezoo.layers import FusedRMSNorm
from fusezoo.recipes.language.head import FusedHead
from fusezoo.recipes.linear import FastLinear
from fusezoo.recipes.llama.model import NORM_EPS, Block


class FusedBlock(Block):
    linear_class = FastLinear
    norm_class = FusedRMSNorm
    head_class = FusedHead

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return ops.rotary(heads, cos, sin)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, p: float) -> Tensor:
        return ops.attention(query, key, value, dropout_p=p, is_causal=True, enable_gqa=True)

    def apply_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return ops.swiglu(gate, up) if self.settings.gate == "swiglu" else ops.geglu(gate, up)

    def add_and_norm(
        self, branch: Tensor, stream: Tensor, norm: nn.RMSNorm
    ) -> tuple[Tensor, Tensor]:
        return ops.residual_norm(branch, stream, None, norm.weight, None, eps=NORM_EPS, kind="rms")
