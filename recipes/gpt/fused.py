"""The GPT block on fusezoo's kernels: between two matrix products there is one pass at most."""

from torch import Tensor, nn

from fusezoo.layers import FusedDropout, FusedLayerNorm, FusedRMSNorm
from fusezoo.ops import bias_gelu, residual_norm
from fusezoo.ops._matmul import fastest_linear
from fusezoo.recipes.gpt.model import NORM_EPS, Block, GPTSettings
from fusezoo.recipes.linear import FastLinear


class FusedBlock(Block):
    """Each Linear runs without its bias, which the fused op after it adds."""

    head_class = FastLinear

    @staticmethod
    def make_norm(settings: GPTSettings) -> nn.LayerNorm | nn.RMSNorm:
        if settings.norm == "rms":
            return FusedRMSNorm(settings.width, NORM_EPS)
        return FusedLayerNorm(settings.width, NORM_EPS, bias=settings.bias)

    @staticmethod
    def make_dropout(p: float) -> nn.Dropout:
        return FusedDropout(p)

    def forward(self, normed: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        mixed = self.attend(fastest_linear(normed, self.qkv.weight, self.qkv.bias))
        normed, stream = self._add(mixed, self.attention_out, stream, self.mlp_norm)
        hidden = bias_gelu(fastest_linear(normed, self.mlp_in.weight), self.mlp_in.bias)
        return self._add(hidden, self.mlp_out, stream, self.output_norm)

    def _add(
        self, branch: Tensor, projection: nn.Linear, stream: Tensor, norm: nn.LayerNorm | nn.RMSNorm
    ) -> tuple[Tensor, Tensor]:
        return residual_norm(
            fastest_linear(branch, projection.weight),
            stream,
            projection.bias,
            norm.weight,
            getattr(norm, "bias", None),
            p=self.dropout.p,
            training=self.training,
            eps=NORM_EPS,
            kind=self.settings.norm,
        )
