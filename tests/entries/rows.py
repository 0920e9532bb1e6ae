"""Norms, sums, GELU, dropout and determinants."""

from functools import partial

import torch

from fusezoo import ops
from tests.entries.entry import Op, for_each_column, like_input, mask, square_matrices, targets


def _dropout(library, x, keep=None):
    return ops.dropout(x, 0.25) if keep is None else x * (keep / 0.75)


def _picked(library, x, weight, kept, classes, columns):
    """Takes what a loss and an attention take, so that those ways through here stay tested."""
    hits = kept & (classes[..., None] == columns)
    return (library.rms_norm(x, x.shape[-1], weight, 1e-3) * hits).sum(-1)


def _reciprocal_deviation(rows):
    return max(1, (rows.detach().double().var(-1, correction=0) + 1e-5).rsqrt().max().item())


NORM = ("norm_forward", "norm_backward")
SUM = ("residual_bias_forward", "residual_bias_backward")
SUM_NORM = ("residual_norm_forward", "residual_norm_backward")
GELU = ("bias_gelu_forward", "bias_gelu_backward")
DET = ("det_forward", "det_backward")

_TERMS, _COLUMNS = (like_input, like_input), (for_each_column,)
_norm = partial(Op, kernels=NORM, gradient_size=lambda inputs, _: _reciprocal_deviation(inputs[0]))
_sum_norm = partial(
    Op,
    data=_TERMS,
    parameters=_COLUMNS * 3,
    gradient_size=lambda _, found: _reciprocal_deviation(found[1]),
    normalizes_second_output=True,
)
_det = partial(
    Op,
    kernels=DET,
    data=(square_matrices,),
    shapes=((1,), (19, 2), (3, 5), (2, 3, 9)),
    float32_under_autocast=True,
)

OPS = [
    _norm(
        "layer_norm", lambda f, x, w, b: f.layer_norm(x, x.shape[-1], w, b), parameters=_COLUMNS * 2
    ),
    _norm("layer_norm_bare", lambda f, x: f.layer_norm(x, x.shape[-1])),
    _norm(
        "rms_norm",
        lambda f, x, w: f.rms_norm(x, x.shape[-1], w, 1e-3, weight_offset=1),
        parameters=_COLUMNS,
    ),
    _norm(
        "rms_norm_picked",
        _picked,
        parameters=_COLUMNS,
        constants=(mask, targets, lambda shape: torch.arange(shape[-1])),
        dims=4,
        shapes=((1, 1, 1, 2), (2, 3, 5, 33)),
    ),
    Op("residual_bias", lambda f, x, r, b: f.residual_bias(x, r, b), SUM, _TERMS, _COLUMNS),
    Op("residual_scaled", lambda f, x, r: f.residual_bias(x, r, alpha=-0.3), SUM, _TERMS),
    _sum_norm("residual_norm", lambda f, *tensors: f.residual_norm(*tensors), SUM_NORM),
    _sum_norm(
        "residual_rms_dropout",
        lambda f, *terms, **keep: f.residual_norm(*terms, alpha=0.7, p=0.25, kind="rms", **keep),
        (*SUM_NORM, "dropout_mask"),
        p=0.25,
    ),
    Op("bias_gelu", lambda f, x, b: f.bias_gelu(x, b), GELU, parameters=_COLUMNS),
    Op("gelu_tanh", lambda f, x: f.bias_gelu(x, None, "tanh"), GELU),
    Op("dropout", _dropout, ("dropout_mask", "dropout_apply"), p=0.25),
    _det("det", lambda f, x: f.det(x)),
    _det("slogdet", lambda f, x: f.slogdet(x).logabsdet),
]
