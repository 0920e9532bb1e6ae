"""A pre-norm GPT on stock PyTorch layers.

Shapes: B sequences, T positions, C width, H heads, D = C / H, V vocabulary.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusezoo.recipes.errors import require
from fusezoo.recipes.language.head import Head
from fusezoo.recipes.language.next_token import generate, next_token_loss
from fusezoo.recipes.settings import require_choice, require_counts

__all__ = ["GPT", "NORM_EPS", "Block", "GPTSettings", "Rotary", "generate", "next_token_loss"]

NORM_EPS = 1e-5


@dataclass
class GPTSettings:
    """A new field's default must give the model as it was, since older checkpoints lack it."""

    depth: int = 4
    heads: int = 4
    width: int = 128
    context: int = 128
    norm: str = "layer"
    positions: str = "rotary"
    init: str = "torch"
    bias: bool = True
    tie_head: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0
    attention_masks: str = "torch"
    _target_: str = "fusezoo.recipes.gpt.recipe.build"

    def __post_init__(self) -> None:
        require_counts(self, "model", "depth", "heads", "width", "context")
        require_choice("model.norm", self.norm, ("layer", "rms"))
        require_choice("model.positions", self.positions, ("rotary", "learned"))
        require_choice("model.init", self.init, ("torch", "gpt2"))
        require_choice("model.attention_masks", self.attention_masks, ("fused", "torch"))
        for name in ("dropout", "attention_dropout"):
            rate = getattr(self, name)
            require(0 <= rate < 1, f"model.{name}", rate, "at least 0 and below 1")
        unit, reason = self.heads, "model.heads"
        if self.positions == "rotary":
            unit, reason = 2 * self.heads, "twice model.heads, for rotary positions"
        require(
            self.width % unit == 0, "model.width", self.width, f"a multiple of {unit} ({reason})"
        )


def _angles(length: int, heads: int, head_width: int) -> Tensor:
    """How far each pair of features turns at each position; values stay as they are."""
    speeds = 10_000 ** -(torch.arange(0, head_width, 2, dtype=torch.float64) / head_width)
    angles = torch.arange(length)[:, None] * speeds.repeat(heads)  # (T, C / 2)
    return torch.cat([angles, angles, torch.zeros_like(angles)], dim=1)  # (T, 3C / 2)


class Rotary(nn.Module):
    """Rotary positions for packed queries, keys and values, as one complex product."""

    def __init__(self, settings: GPTSettings) -> None:
        super().__init__()
        angles = _angles(settings.context, settings.heads, settings.width // settings.heads)
        self._exact = self.tabulate(angles)
        self._table = self._exact.float()

    @staticmethod
    def tabulate(angles: Tensor) -> Tensor:
        return torch.stack([angles.cos(), angles.sin()], dim=-1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Rotary":
        """The table follows `to()` like a buffer, but never to below float32."""
        moved = fn(self._table[:0])
        self._table = self._exact.to(torch.promote_types(moved.dtype, torch.float32)).to(
            moved.device
        )
        return self

    def forward(self, qkv: Tensor) -> Tensor:  # (B, T, 3C)
        table = self._table[: qkv.shape[1]]
        pairs = qkv.to(table.dtype).unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # Inductor generates no code for complex numbers.
            (x, y), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
            turned = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
        else:
            turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
        return turned.flatten(-2).to(qkv.dtype)


class Block(nn.Module):
    """Attention and an MLP. Each branch is followed by the norm for whatever comes next.

    So a block takes and returns the residual stream both normalised and as it is, and no
    residual sum is parted from its norm by the edge of a module.
    """

    head_class: type[Head] = Head
    rotary_class: type[Rotary] = Rotary

    def __init__(self, settings: GPTSettings, rotary: Rotary | None) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=settings.bias)
        self.settings = settings
        self.rotary = rotary
        self.qkv = linear(settings.width, 3 * settings.width)
        self.attention_out = linear(settings.width, settings.width)
        self.mlp_norm = self.make_norm(settings)
        self.mlp_in = linear(settings.width, 4 * settings.width)
        self.mlp_out = linear(4 * settings.width, settings.width)
        self.output_norm = self.make_norm(settings)
        self.dropout = self.make_dropout(settings.dropout)

    @staticmethod
    def make_norm(settings: GPTSettings) -> nn.LayerNorm | nn.RMSNorm:
        if settings.norm == "rms":
            return nn.RMSNorm(settings.width, NORM_EPS)
        return nn.LayerNorm(settings.width, NORM_EPS, bias=settings.bias)

    @staticmethod
    def make_dropout(p: float) -> nn.Dropout:
        return nn.Dropout(p)

    def attend(self, qkv: Tensor) -> Tensor:  # (B, T, 3C) -> (B, T, C)
        if self.rotary is not None:
            qkv = self.rotary(qkv)
        # Unbinding before transposing lets backward write the packed gradient in one pass.
        parts = qkv.unflatten(-1, (3, self.settings.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)  # (B, H, T, D)
        p = self.settings.attention_dropout if self.training else 0.0
        return self.attention(query, key, value, p).transpose(1, 2).flatten(2)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, p: float) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=p, is_causal=True)

    def forward(self, normed: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        stream = stream + self.dropout(self.attention_out(self.attend(self.qkv(normed))))
        hidden = F.gelu(self.mlp_in(self.mlp_norm(stream)))
        stream = stream + self.dropout(self.mlp_out(hidden))
        return self.output_norm(stream), stream


class GPT(nn.Module):
    """Maps tokens (B, T) to logits (B, T, V). Every `block` class gives the same state dict."""

    def __init__(self, settings: GPTSettings, vocabulary: int, block: type[Block] = Block) -> None:
        super().__init__()
        self.context = settings.context
        self.embedding = nn.Embedding(vocabulary, settings.width)
        rotary = block.rotary_class(settings) if settings.positions == "rotary" else None
        self.positions = None if rotary else nn.Embedding(settings.context, settings.width)
        self.dropout = block.make_dropout(settings.dropout)
        self.input_norm = block.make_norm(settings)
        self.blocks = nn.ModuleList(block(settings, rotary) for _ in range(settings.depth))
        self.head = block.head_class(settings.width, vocabulary)
        if settings.tie_head:
            self.embedding.weight = self.head.weight
        if settings.init == "gpt2":
            self._initialise_like_gpt2()

    def _initialise_like_gpt2(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("_out.weight"):  # These add to the stream, two for each block.
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * len(self.blocks)))
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, or with `targets` (B, T) the mean loss."""
        stream = self.embedding(tokens)  # (B, T, C)
        if self.positions is not None:
            stream = stream + self.positions.weight[: tokens.shape[1]]
        stream = self.dropout(stream)
        normed = self.input_norm(stream)
        for block in self.blocks:
            normed, stream = block(normed, stream)
        output: Tensor = self.head(normed, targets)
        return output
