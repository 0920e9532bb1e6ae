"""Attention. tests/ops/test_attention.py has the lengths at which its kernel changes its ways."""

from functools import partial

import torch

from tests.entries.entry import Op, like_input

KERNELS = ("attention_forward", "attention_backward")


def _moderate(shape):
    """The error of a score grows with its size, and the exponential magnifies it."""
    return like_input(shape) / 2


def _seen(shape):
    """Shared by the heads."""
    return torch.rand(shape[0], 1, shape[2], shape[2]) < 0.8


_attention = partial(
    Op,
    kernels=KERNELS,
    data=(_moderate, _moderate, like_input),
    dims=4,
    shapes=((1, 1, 1, 1), (2, 3, 7, 31), (1, 2, 33, 32), (2, 1, 100, 33)),
    has_cuda_kernels=False,
    mixes_dtypes=False,
    follows_autocast=True,
)

OPS = [
    _attention("attention", lambda f, *operands: f.attention(*operands, is_causal=True)),
    _attention(
        "attention_masked_dropout",
        lambda f, *operands, **keep: f.attention(*operands, 0.25, **keep),
        constants=(_seen,),
        p=0.25,
        dropped=lambda inputs: inputs[0] @ inputs[1].mT,
    ),
]
