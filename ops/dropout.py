"""Dropout that saves one bit an element: one draw from torch's generator, expanded by Philox."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_float_tensor, check_number
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.paths import device_type, is_plain
from fusezoo.ops._core.private import is_exporting
from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops.reference import dropout as reference
from fusezoo.ops.reference._precision import compute_dtype

_expand_seed = define(
    "dropout_mask(Tensor like, Tensor seed, float p) -> Tensor",
    lambda like, *_: like.new_empty(((like.numel() + 31) // 32,), dtype=torch.int32),
)
_apply_mask = define(
    "dropout_apply(Tensor input, Tensor mask, float p) -> Tensor", lambda x, *_: dense_like(x)
)


def draw_seed(like: Tensor) -> Tensor:
    # It stays on the device: no host sync, and each replay of a CUDA graph draws anew.
    return torch.randint(2**62, (1,), device=like.device)


def draw_mask(like: Tensor, p: float) -> Any:
    """One bit for each element of `like`, from the kernel."""
    return _expand_seed(like, draw_seed(like), p)


def reference_factors(like: Tensor, p: float) -> Tensor:
    """What dropout multiplies each element of `like` by, without a kernel."""
    if is_plain(like) and device_type(like) in ("cpu", "cuda") and not is_exporting():
        mask = reference.draw_mask(like.numel(), draw_seed(like), p)
        return reference.keep_factors(mask, like, p)
    # Sharded tensors, other devices and exported graphs have their own idea of randomness.
    return torch.nn.functional.dropout(torch.ones_like(like, dtype=compute_dtype(like.dtype)), p)


def _forward(input: Tensor, p: float) -> Any:
    mask = draw_mask(input, p)
    return _apply_mask(input, mask, p), (mask,), (p,)


_DROPOUT = Op(
    "Dropout",
    lambda input, p: (input * reference_factors(input, p)).to(input.dtype),
    kernel=lambda input, p: _apply_mask(input, draw_mask(input, p), p),
    forward=_forward,
    backward=lambda dy, mask, p: (_apply_mask(dy, mask, p),),
    graph_backward=lambda dy, mask, p: (dy * reference.keep_factors(mask, dy, p),),
    stand_in=torch.nn.functional.dropout,
    elementwise=True,
)


def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    The mask follows from torch's generator, but is not the one that torch's dropout would draw.
    With `training=False` or `p=0`, `input` itself is returned.
    """
    p = check_number("dropout", "p", p, 0.0, 1.0)
    drops = training and p > 0
    if (drops or type(input) is not Tensor) and needs_detour(input):
        return detour(dropout, input, p) if drops else input
    check_float_tensor("dropout", "input", input)
    return _DROPOUT.run((input,), (p,)) if drops else input
