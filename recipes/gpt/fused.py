"""The GPT block on fusezoo's kernels: between two matrix products there is one pass at most."""

import torch
from torch import Tensor, nn

from fusezoo.layers import FusedDropout, FusedLayerNorm, FusedRMSNorm
from fusezoo.ops import attention, bias_gelu, residual_norm, rotary
from fusezoo.ops._matmul import fastest_linear
from fusezoo.recipes.gpt.model import NORM_EPS, Block, GPTSettings, Rotary
from fusezoo.recipes.language.head import FusedHead


class FusedRotary(Rotary):
    @staticmethod
    def tabulate(angles: Tensor) -> Tensor:
        turning = angles[:, : angles.shape[1] // 3 * 2]  # The values pass through.
        return torch.stack([turning.cos(), turning.sin()])

    def forward(self, qkv: Tensor) -> Tensor:
        cos, sin = self._table[:, : qkv.shape[1]]
        return rotary(qkv, cos, sin, interleaved=True)


class FusedBlock(Block):
    """Each Linear runs without its bias, which the fused op after it adds."""

    head_class = FusedHead
    rotary_class = FusedRotary

    @staticmethod
    def make_norm(settings: GPTSettings) -> nn.LayerNorm | nn.RMSNorm:
        if settings.norm == "rms":
            return FusedRMSNorm(settings.width, NORM_EPS)
        return FusedLayerNorm(settings.width, NORM_EPS, bias=settings.bias)

    @staticmethod
    def make_dropout(p: float) -> nn.Dropout:
        return FusedDropout(p)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, p: float) -> Tensor:
        if p and self.settings.attention_masks == "torch":
            return super().attention(query, key, value, p)
        return attention(query, key, value, dropout_p=p, is_causal=True)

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
