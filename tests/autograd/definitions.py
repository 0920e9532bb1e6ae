"""The ops of `fusezoo.ops`, written from the NumPy engine's primitives: a second opinion.

Names and signatures are those of `fusezoo.ops`. Arguments are `fusezoo.autograd` Tensors.
"""

import math

import numpy as np

from fusezoo.autograd import Tensor, concatenate, erf, log_softmax, softmax, stack, tanh, where
from fusezoo.autograd.linalg import SignAndLogAbsDet


def _trailing_axes(normalized_shape):
    return tuple(range(-np.size(normalized_shape), 0))


def _plus(x, bias):
    return x if bias is None else x + bias


def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    centred = input - input.mean(_trailing_axes(normalized_shape), keepdims=True)
    return _plus(rms_norm(centred, normalized_shape, weight, eps), bias)


def rms_norm(input, normalized_shape, weight=None, eps=None, *, weight_offset=0.0):
    """The default `eps` follows the dtype: pass it when checking a narrower dtype in float64."""
    eps = float(np.finfo(input.dtype).eps) if eps is None else eps
    mean_square = (input * input).mean(_trailing_axes(normalized_shape), keepdims=True)
    normalized = input / (mean_square + eps) ** 0.5
    return normalized if weight is None else normalized * (weight_offset + weight)


def residual_bias(input, residual, bias=None, output=None, alpha=1):
    """`output` only says where a kernel writes, so it plays no part here."""
    return _plus(input + (1 if alpha is None else alpha) * residual, bias)


def residual_norm(
    input,
    residual,
    bias=None,
    weight=None,
    norm_bias=None,
    *,
    alpha=1.0,
    p=0.0,
    training=True,
    eps=1e-5,
    kind="layer",
    keep=None,
):
    """`keep` is the boolean dropout mask, needed when `p > 0` in training."""
    branch = _plus(input, bias)
    if training and p > 0:
        assert keep is not None, "dropout needs the mask that the kernel drew"
        branch = where(keep, branch / (1 - p) if p < 1 else 0, branch * 0)
    total = branch + alpha * residual
    norm = {"layer": layer_norm, "rms": rms_norm}[kind]
    return _plus(norm(total, total.shape[-1], weight, eps=eps), norm_bias), total


def bias_gelu(input, bias=None, approximate="none"):
    x = _plus(input, bias)
    if approximate == "tanh":
        return x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + erf(x / math.sqrt(2))) / 2


def swiglu(gate, up):
    return gate * gate.sigmoid() * up


def geglu(gate, up, approximate="none"):
    return bias_gelu(gate, None, approximate) * up


def rotary(input, cos, sin, *, interleaved=False):
    half = cos.shape[-1]
    rotated, rest = input[..., : 2 * half], input[..., 2 * half :]
    if interleaved:
        a, b = rotated[..., 0::2], rotated[..., 1::2]
    else:
        a, b = rotated[..., :half], rotated[..., half:]
    pair = a * cos - b * sin, b * cos + a * sin
    rotated = stack(pair, -1).reshape(rotated.shape) if interleaved else concatenate(pair, -1)
    return concatenate([rotated, rest], -1)


def attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
    keep=None,
):
    """`keep` is the boolean dropout mask of the weights, needed when `dropout_p > 0`."""
    if enable_gqa:
        heads = np.arange(query.shape[-3]) // (query.shape[-3] // key.shape[-3])
        key, value = key[..., heads, :, :], value[..., heads, :, :]
    scores = query @ key.transpose() * (query.shape[-1] ** -0.5 if scale is None else scale)
    seen = np.tri(*scores.shape[-2:], dtype=bool) if is_causal else np.ones(scores.shape, bool)
    if attn_mask is not None and attn_mask.dtype == bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    sees_any = seen.any(-1, keepdims=True)
    weights = softmax(where(seen | ~sees_any, scores, -np.inf)) * sees_any
    return (weights * (keep / (1 - dropout_p)) if dropout_p else weights) @ value


def cross_entropy(
    input,
    target,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
):
    """`input` is `(rows, classes)`; `target` and `weight` are NumPy arrays."""
    classes = input.shape[-1]
    weight = np.ones(classes) if weight is None else weight
    counted = (target != ignore_index)[:, None]
    hits = (target[:, None] == np.arange(classes)) & counted
    shares = (hits * (1 - label_smoothing) + counted * (label_smoothing / classes)) * weight
    logits = input if softcap is None else softcap * tanh(input / softcap)
    losses = -(log_softmax(logits) * shares).sum(-1)
    if reduction == "none":
        return losses
    return losses.sum() / (hits * weight).sum() if reduction == "mean" else losses.sum()


def linear_cross_entropy(input, linear_weight, target, *, linear_bias=None, **options):
    logits = _plus(input.reshape((-1, input.shape[-1])) @ linear_weight.T, linear_bias)
    losses = cross_entropy(logits, target.reshape(-1), **options)
    return losses.reshape(target.shape) if losses.ndim else losses


def _factors(input):
    """A sign and factors whose product is the determinant, by elimination with full pivoting.

    A pivot is zero only if all that is left is zero. With the last 2 x 2 block written out, the
    first and second derivatives are then right at every rank.
    """
    *batch_shape, n, _ = input.shape
    count = math.prod(batch_shape)
    a = input.reshape((count, n, n))
    batch, sign, factors = np.arange(count)[:, None, None], np.ones(count, input.dtype), []
    for size in range(n, 2, -1):
        row, column = np.divmod(abs(a.numpy()).reshape(count, size * size).argmax(1), size)
        sign *= (-1) ** (row + column)
        rows, columns = (
            np.argsort(np.arange(size) != first[:, None], kind="stable") for first in (row, column)
        )
        a = a[batch, rows[:, :, None], columns[:, None, :]]
        pivot = a[:, :1, :1]
        factors.append(pivot)
        a = a[:, 1:, 1:] - a[:, 1:, :1] / where(pivot.numpy() == 0, 1, pivot) * a[:, :1, 1:]
    if n >= 2:
        factors.append(a[:, 0, 0] * a[:, 1, 1] - a[:, 0, 1] * a[:, 1, 0])
    else:
        factors.append(a if n == 1 else a.sum((1, 2)) + 1)
    return sign.reshape(batch_shape), [factor.reshape(batch_shape) for factor in factors]


def det(input, *, singular_grad="exact"):
    sign, factors = _factors(input)
    value = math.prod(factors) * sign
    return where(value.numpy() == 0, 0, value) if singular_grad == "zero" else value


def slogdet(input):
    sign, factors = _factors(input)
    signs = [np.asarray(np.sign(factor.numpy())) for factor in factors]
    logabsdet = sum((factor * s).log() for factor, s in zip(factors, signs, strict=True))
    return SignAndLogAbsDet(Tensor(sign * math.prod(signs), requires_grad=False), logabsdet)
