"""Dropout masks: one draw from torch's generator, expanded by a counter-based one."""

import torch
from torch import Tensor

from fusezoo.ops._core.native import define
from fusezoo.ops._core.paths import is_plain
from fusezoo.ops._core.private import is_exporting
from fusezoo.ops.reference import dropout as reference
from fusezoo.ops.reference._precision import compute_dtype


@define("dropout_mask(Tensor like, Tensor seed, float p) -> Tensor")
def _expand_seed(like: Tensor, _seed: Tensor, _p: float) -> Tensor:
    return like.new_empty(((like.numel() + 31) // 32,), dtype=torch.int32)


def _draw_seed(like: Tensor) -> Tensor:
    # It stays on the device: no host sync, and each replay of a CUDA graph draws anew.
    return torch.randint(2**62, (1,), device=like.device)


def draw_mask(like: Tensor, p: float) -> Tensor:
    """One bit for each element of `like`, from the kernel."""
    mask: Tensor = _expand_seed(like.detach(), _draw_seed(like), p)
    return mask


def reference_factors(like: Tensor, p: float) -> Tensor:
    """What dropout multiplies each element of `like` by, without a kernel."""
    if is_plain(like) and like.device.type in ("cpu", "cuda") and not is_exporting():
        mask = reference.draw_mask(like.numel(), _draw_seed(like), p)
        return reference.keep_factors(mask, like, p)
    # Sharded tensors, other devices and exported graphs have their own idea of randomness.
    return torch.nn.functional.dropout(torch.ones_like(like, dtype=compute_dtype(like.dtype)), p)
