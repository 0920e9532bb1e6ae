"""`nn.TransformerEncoderLayer`, with the norm first or last."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusezoo.layers._swap import joins
from fusezoo.layers._swap.dataflow import Symbol, child_marker, trace, unknown_version
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.retype import Match, class_of
from fusezoo.layers._swap.sublayers import BIAS_GELU, RESIDUAL_NORM, require_joinable


@dataclass(frozen=True)
class EncoderLayer:
    def __call__(
        self,
        layer: Any,
        src: Any,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        # For inference torch has a single op for the whole layer, which stays in charge.
        inference = not layer.training and not (
            torch.is_grad_enabled() and any(p.requires_grad for p in (src, *layer.parameters()))
        )
        if inference or not joins.takes_kernels(src):
            return NotImplemented
        masks = _additive(src_mask, src.dtype), _additive(src_key_padding_mask, src.dtype)
        if layer.norm_first:
            attended = _attend(layer, layer.norm1(src), *masks, is_causal)
            normed, total = joins.add_norm(attended, layer.dropout1, src, layer.norm2)
            return total + layer.dropout2(joins.call(layer.linear2, _expand(layer, normed)))
        attended = _attend(layer, src, *masks, is_causal)
        normed, _ = joins.add_norm(attended, layer.dropout1, src, layer.norm1)
        expanded = _expand(layer, normed)
        return joins.add_norm(expanded, layer.dropout2, normed, layer.norm2, linear=layer.linear2)[
            0
        ]


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The mask in the form in which the stock layer hands it to its attention."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


def _attend(layer: Any, input: Any, mask: Any, padding: Any, is_causal: Any) -> Any:
    return layer.self_attn(
        input,
        input,
        input,
        attn_mask=mask,
        key_padding_mask=padding,
        need_weights=False,
        is_causal=is_causal,
    )[0]


def _expand(layer: Any, input: Tensor) -> Any:
    if layer.activation is functional.gelu:
        return layer.dropout(joins.linear_exact_gelu(layer.linear1, input))
    return layer.dropout(joins.linear_gelu(layer.linear1, layer.activation, input))


def _expected(self: Any, src: Symbol, *masks_and_hint: Any) -> Any:
    def attend(input: Symbol) -> Any:
        return self.dropout1(_attend(self, input, *masks_and_hint))

    def feed_forward(input: Symbol) -> Any:
        return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(input)))))

    if self.norm_first:
        total = src + attend(self.norm1(src))
        return total + feed_forward(self.norm2(total))
    normed = self.norm1(src + attend(src))
    return self.norm2(normed + feed_forward(normed))


class _Batch(Symbol):
    """Answers what the layer asks while it rules out its inference path."""

    dtype = torch.float32
    is_nested = False

    def dim(self) -> int:
        return 3


def match_encoder_layer(layer: nn.Module) -> Match | None:
    if not isinstance(layer, nn.TransformerEncoderLayer):
        return None
    for method in ("forward", "_sa_block", "_ff_block"):
        inherited = getattr(class_of(layer), method) is getattr(nn.TransformerEncoderLayer, method)
        if method in vars(layer) or not inherited:
            raise UnsuitableError(f"it overrides {method}")
    masks = (torch.zeros(size, dtype=torch.float32, device="cpu") for size in (1, 2))
    inputs = _Batch("src"), *masks, Symbol("is_causal")
    for norm_first in (False, True):
        flags = {"training": True, "norm_first": norm_first, "activation": child_marker}
        actual, expected = (
            trace(layer, forward, *inputs, **flags)
            for forward in (class_of(layer).forward, _expected)
        )
        if actual != expected:
            raise unknown_version("it calls its child modules in another way")
    require_joinable(layer.dropout1, layer.norm2 if layer.norm_first else layer.norm1)
    absorbed = ("dropout1", "norm2") + (() if layer.norm_first else ("norm1", "dropout2"))
    description = RESIDUAL_NORM
    if layer.activation is functional.gelu or joins.gelu_of(layer.activation):
        description += f", {BIAS_GELU}"
        absorbed += ("activation",)
    return Match(EncoderLayer(), f"{description}; inference stays with torch", absorbed)
