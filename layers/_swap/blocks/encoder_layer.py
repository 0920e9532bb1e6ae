"""`nn.TransformerEncoderLayer`, whose forward is mostly the choice of its inference path.

That cannot be traced. So the rest is restated here, and the probe holds it against torch's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._stock import original
from fusezoo.layers._swap.errors import UnsuitableError, unknown_block


def require_torchs_own(stock: type[nn.Module]) -> None:
    for method in ("forward", "_sa_block", "_ff_block"):
        if getattr(stock, method, None) is not getattr(nn.TransformerEncoderLayer, method, stock):
            raise UnsuitableError(f"it overrides {method}")
        if original(nn.TransformerEncoderLayer, method) is None:
            raise unknown_block(f"its {method} has been patched")


def restated(
    self: Any,
    src: Any,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = False,
) -> Any:
    mask, padding = _additive(src_mask, src), _additive(src_key_padding_mask, src)
    if self.norm_first:
        total = src + self._sa_block(self.norm1(src), mask, padding, is_causal)
        return total + self._ff_block(self.norm2(total))
    normed = self.norm1(src + self._sa_block(src, mask, padding, is_causal))
    return self.norm2(normed + self._ff_block(normed))


def _additive(mask: Tensor | None, src: Tensor) -> Tensor | None:
    """The mask in the form in which the stock layer hands it to its attention."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=src.dtype).masked_fill_(mask, -torch.inf)


def is_training(layer: nn.Module, src: Tensor) -> bool:
    """For inference torch has a single op for the whole layer, which stays in charge."""
    if layer.training:
        return True
    weight = getattr(layer.linear1, "weight", None)
    return torch.is_grad_enabled() and (
        src.requires_grad or getattr(weight, "requires_grad", False)
    )
