"""A Llama-style model on stock PyTorch layers: RMS norms, rotary positions, grouped queries and a
gated MLP.

Shapes: B sequences, T positions, C width, H heads, G key-value heads, D = C / H, V vocabulary.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusezoo.recipes.errors import require
from fusezoo.recipes.language.head import Head
from fusezoo.recipes.settings import require_choice, require_counts

NORM_EPS = 1e-5


@dataclass
class LlamaSettings:
    depth: int
    heads: int
    kv_heads: int
    width: int
    mlp_width: int
    context: int
    gate: str
    rotary_base: float
    tie_head: bool
    attention_dropout: float

    def __post_init__(self) -> None:
        require_counts(self, "model", "depth", "heads", "kv_heads", "width", "mlp_width", "context")
        require_choice("model.gate", self.gate, ("swiglu", "geglu"))
        base, rate, unit = self.rotary_base, self.attention_dropout, 2 * self.heads
        require(0 < base < math.inf, "model.rotary_base", base, "positive")
        require(0 <= rate < 1, "model.attention_dropout", rate, "at least 0 and below 1")
        expected = f"a divisor of model.heads={self.heads}"
        require(self.heads % self.kv_heads == 0, "model.kv_heads", self.kv_heads, expected)
        expected = f"a multiple of {unit} (twice model.heads, for rotary positions)"
        require(self.width % unit == 0, "model.width", self.width, expected)


class Block(nn.Module):
    """Attention and an MLP. Each branch is followed by the norm for whatever comes next.

    So a block takes and returns the residual stream both normalised and as it is, and no
    residual sum is parted from its norm by the edge of a module.
    """

    linear_class: type[nn.Linear] = nn.Linear
    norm_class: type[nn.RMSNorm] = nn.RMSNorm
    head_class: type[Head] = Head

    def __init__(self, settings: LlamaSettings) -> None:
        super().__init__()
        self.settings = settings
        width, linear = settings.width, self.linear_class
        kv_width = width // settings.heads * settings.kv_heads
        self.query = linear(width, width, bias=False)
        self.key = linear(width, kv_width, bias=False)
        self.value = linear(width, kv_width, bias=False)
        self.attention_out = linear(width, width, bias=False)
        self.mlp_norm = self.norm_class(width, NORM_EPS)
        self.gate = linear(width, settings.mlp_width, bias=False)
        self.up = linear(width, settings.mlp_width, bias=False)
        self.mlp_out = linear(settings.mlp_width, width, bias=False)
        self.output_norm = self.norm_class(width, NORM_EPS)

    def forward(
        self, normed: Tensor, stream: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        query = self.rotate(self.split_heads(self.query(normed)), cos, sin)  # (B, H, T, D)
        key = self.rotate(self.split_heads(self.key(normed)), cos, sin)  # (B, G, T, D)
        value = self.split_heads(self.value(normed))  # (B, G, T, D)
        p = self.settings.attention_dropout if self.training else 0.0
        mixed = self.attend(query, key, value, p).transpose(1, 2).flatten(2)  # (B, T, C)
        normed, stream = self.add_and_norm(self.attention_out(mixed), stream, self.mlp_norm)

        hidden = self.apply_gate(self.gate(normed), self.up(normed))
        return self.add_and_norm(self.mlp_out(hidden), stream, self.output_norm)

    def split_heads(self, features: Tensor) -> Tensor:
        head_width = self.settings.width // self.settings.heads
        return torch.unflatten(features, -1, (-1, head_width)).transpose(1, 2)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = heads.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(heads.dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, p: float) -> Tensor:
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=p, is_causal=True, enable_gqa=True
        )

    def apply_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return (F.silu(gate) if self.settings.gate == "swiglu" else F.gelu(gate)) * up

    def add_and_norm(
        self, branch: Tensor, stream: Tensor, norm: nn.RMSNorm
    ) -> tuple[Tensor, Tensor]:
        stream = stream + branch
        return norm(stream), stream


class Llama(nn.Module):
    """Maps tokens (B, T) to logits (B, T, V). Every `block` class gives the same state dict."""

    def __init__(
        self, settings: LlamaSettings, vocabulary: int, block: type[Block] = Block
    ) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = nn.Embedding(vocabulary, settings.width)
        self.input_norm = block.norm_class(settings.width, NORM_EPS)
        self.blocks = nn.ModuleList(block(settings) for _ in range(settings.depth))
        self.head = block.head_class(settings.width, vocabulary)
        if settings.tie_head:
            self.embedding.weight = self.head.weight
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, or with `targets` (B, T) the mean loss."""
        stream = self.embedding(tokens)  # (B, T, C)
        cos, sin = self._turns(stream)  # (T, D / 2)
        normed = self.input_norm(stream)
        for block in self.blocks:
            normed, stream = block(normed, stream, cos, sin)
        output: Tensor = self.head(normed, targets)
        return output

    def _turns(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        """Not buffers, which a cast of the model would round to 16 bits."""
        head_width = self.settings.width // self.settings.heads
        exponents = torch.arange(0, head_width, 2, dtype=torch.float64) / -head_width
        angles = torch.arange(stream.shape[1])[:, None] * self.settings.rotary_base**exponents
        dtype = torch.promote_types(stream.dtype, torch.float32)
        return angles.cos().to(stream.device, dtype), angles.sin().to(stream.device, dtype)
