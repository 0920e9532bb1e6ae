"""Fused dropout for attention weights on the CPU.

With dropout, torch's CPU attention is a series of plain ops, and drawing the mask is the slowest
of them after the products. A GPU has attention kernels of its own, which stay in charge.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusezoo.layers._swap.joins import is_unobserved
from fusezoo.layers.dropout import FusedDropout


def attention_through(dropout: Any, input: Tensor) -> AbstractContextManager[Any]:
    """Inside, `scaled_dot_product_attention` uses the module `dropout` where that is faster."""
    active = type(dropout) is FusedDropout and dropout.training and dropout.p > 0
    if active and input.is_cpu and not dropout.inplace and is_unobserved(dropout):
        return _Interception(dropout)
    return nullcontext()


class _Interception(TorchFunctionMode):
    def __init__(self, dropout: FusedDropout) -> None:
        super().__init__()
        self.dropout = dropout

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            output = _attend(self.dropout, *args, **kwargs)
            if output is not None:
                return output
        return func(*args, **kwargs)


def _attend(
    dropout: FusedDropout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **others: Any,
) -> Tensor | None:
    """None for the calls that are left to torch."""
    if (
        not (dropout_p == dropout.p and query.is_cpu and query.dtype == torch.float32)
        or torch.is_autocast_enabled("cpu")
        or (is_causal and attn_mask is not None)
        or others
    ):
        return None
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
    elif attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = scores.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    # As in torch's own attention, a row that is masked throughout gives zeros and not NaN.
    weights = torch.ops.aten._safe_softmax(scores, -1)
    return dropout.forward(weights) @ value
