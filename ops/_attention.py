"""Attention with fused dropout on its weights, for the CPU.

With dropout, torch's CPU attention is a series of plain ops, and drawing the mask is the slowest
of them after the products. A GPU has attention kernels of its own, which stay in charge.
"""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core import native, private
from fusezoo.ops._core.paths import is_plain, use_kernel
from fusezoo.ops.dropout import dropout


def draws_own_masks(input: Tensor) -> bool:
    """Nothing here may differ between a forward pass and its recomputation."""
    if not (input.is_cpu and is_plain(input)) or torch.is_autocast_enabled("cpu"):
        return False
    if native.forced_reference:
        return not private.is_intercepted()
    return use_kernel(input)


def attention_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **others: Any,
) -> Any:
    """As `F.scaled_dot_product_attention`, or NotImplemented to leave the call to torch."""
    if (
        not (dropout_p > 0 and query.dtype == torch.float32 and draws_own_masks(query))
        or query.is_nested
        or not is_plain(attn_mask)
        or (is_causal and attn_mask is not None)
        or others
    ):
        return NotImplemented
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    elif attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = scores.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    # As in torch's own attention, a row that is masked throughout gives zeros and not NaN.
    return dropout(private.safe_softmax(scores, -1), dropout_p) @ value
