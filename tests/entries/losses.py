"""Cross-entropies."""

from functools import partial

import torch

from tests.entries.entry import Op, like_input, promoted

LOSS = ("cross_entropy_forward", "cross_entropy_backward")
BOTH = "cross_entropy_both"
CLASSES = 37


def _targets(classes, rows):
    """The first row and the third count, so that a mean is defined and a NaN there shows."""
    if classes == 0:
        return torch.full((rows,), -100)
    ignored = (torch.rand(rows) < 0.3) & (torch.arange(rows) % 2 == 1)
    return torch.randint(classes, (rows,)).masked_fill(ignored, -100)


def _class_weights(classes):
    return torch.randint(1, 9, (classes,)) / 4


def _layer(shape):
    return torch.randn(CLASSES, shape[-1]) / max(shape[-1], 1) ** 0.5


_loss = partial(Op, output_dtype=lambda dtype: promoted(dtype, torch.float32), dims=2)
_rows = partial(
    _loss,
    kernels=LOSS,
    data=(lambda shape: 3 * like_input(shape),),
    # Around a vector and a CPU's block; a GPU's warp and block, aligned and not.
    shapes=(*[(3, n) for n in (1, 2, 7, 31, 32, 33, 1024, 1025, 2048, 2049, 8200)], (300, 5)),
)
_linear = partial(
    _loss,
    data=(like_input,),
    parameters=(_layer, lambda shape: torch.randn(CLASSES)),
    multiplies_by_library=True,
    shapes=((1, 1), (3, 7), (5, 32), (300, 33)),
)
_OF_LOGITS = (lambda shape: _targets(shape[-1], shape[0]), lambda shape: _class_weights(shape[-1]))
_OF_LAYER = (
    lambda shape: _targets(CLASSES * (shape[-1] > 0), shape[0]),
    lambda shape: _class_weights(CLASSES),
)
_OPTIONS = {"label_smoothing": 0.125, "softcap": 4.0}

OPS = [
    _rows(
        "cross_entropy",
        lambda f, x, t: f.cross_entropy(x, t, reduction="none"),
        constants=_OF_LOGITS[:1],
    ),
    _rows(
        "cross_entropy_options",
        lambda f, x, t, w: f.cross_entropy(x, t, w, reduction="sum", **_OPTIONS),
        constants=_OF_LOGITS,
    ),
    _linear(
        "linear_cross_entropy",
        lambda f, x, w, b, t: f.linear_cross_entropy(x, w, t, linear_bias=b, reduction="none"),
        (LOSS[0], BOTH),
        constants=_OF_LAYER[:1],
        forward_kernels=LOSS[:1],
    ),
    _linear(
        "linear_cross_entropy_options",
        lambda f, x, w, b, t, c: f.linear_cross_entropy(
            x, w, t, linear_bias=b, weight=c, **_OPTIONS
        ),
        (BOTH,),
        constants=_OF_LAYER,
        forward_kernels=LOSS[:1],
    ),
]
