"""Determinants and their derivatives as plain values, from a kernel or from the reference.

Nothing here is differentiable or conjugates anything. The reference branches on its data, so it
is wrapped in ops of its own, which torch.compile and fake tensors do not look into.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops.reference import det as reference
from fusezoo.ops.reference._precision import under_autocast

_KERNEL_DTYPES = (torch.float32, torch.float64)
_MAX_CPU_ORDER, _MAX_CUDA_ORDER = 256, 32
# How many copies of its input a higher derivative holds at once.
_ROWS_AT_ONCE = 16


def _has_kernel(input: Tensor, weight: Tensor | None = None) -> bool:
    limit = _MAX_CPU_ORDER if input.is_cpu else _MAX_CUDA_ORDER
    return input.dtype in _KERNEL_DTYPES and input.shape[-1] <= limit and use_kernel(input, weight)


def det(input: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    """The determinant, and any factors that would spare `gradient` some work."""
    if _has_kernel(input):
        return _det_kernel(input), ()
    factors = reference.Factors(*_factor(input))
    return reference.det(factors), factors


def slogdet(input: Tensor) -> tuple[tuple[Tensor, Tensor], Sequence[Tensor]]:
    """As det, for (sign, logabsdet)."""
    if _has_kernel(input):
        return _slogdet_kernel(input), ()
    factors = reference.Factors(*_factor(input))
    return reference.slogdet(factors), factors


def gradient(input: Tensor, weight: Tensor, log: bool, factors: Sequence[Tensor] = ()) -> Tensor:
    """`weight` times the cofactor matrix, or with `log` times the transposed inverse."""
    result: Tensor = (
        _gradient_kernel(input, weight, log)
        if not factors and _has_kernel(input, weight)
        else _gradient_from_factors(input, weight, log, *(factors or _factor(input)))
    )
    return result


def cofactor_derivative(input: Tensor, weight: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """`weight` times the cofactor matrix, differentiated once along each of `directions`."""
    if not directions:
        return gradient(input, weight, False)
    # Jacobi's formula is checked on the host, and a GPU's kernels must not be made to wait.
    may_wait = input.is_cpu or not _has_kernel(input)
    if len(directions) == 1 and input.shape[-1] > _ROWS_AT_ONCE and may_wait:
        result: Tensor = _hessian_product(input, weight, directions[0])
        return result
    return _by_replacing_rows(input, weight, directions)


def _by_replacing_rows(input: Tensor, weight: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """det is linear in each row, so its derivative along V is the sum over i of the determinants
    with row i taken from V. That holds at any rank, and costs n times as much for each order.
    """
    n, (direction, *others) = input.shape[-1], directions
    # Skipping the zero rows of V keeps singular terms, which are zero, off the slow path.
    used = (direction != 0).any(-1)
    rows = torch.where(used.unsqueeze(-1), direction, input).movedim(-2, -1)
    weights = torch.where(used, weight.unsqueeze(-1), 0).movedim(-1, 0)
    parts = []
    for start in range(0, n, _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, n - start)
        new = rows.narrow(-1, start, count)
        zeros = torch.zeros_like(new)
        terms = cofactor_derivative(
            _with_rows(input, new, start),
            weights.narrow(0, start, count),
            [_with_rows(other, zeros, start) for other in others],
        )
        parts.append(_with_rows(terms, zeros, start).sum(0))
    return sum(parts[1:], parts[0])


def _with_rows(matrices: Tensor, rows: Tensor, start: int) -> Tensor:
    """Copies (count, ..., n, n) of `matrices`, where copy i has `rows[..., i]` as row start + i."""
    *batch, n, count = rows.shape
    return matrices.expand(count, *batch, n, n).diagonal_scatter(rows, start, 0, -2)


def sandwich(left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
    """`left @ middle.mT @ right` in full precision, whatever autocast says."""
    if not under_autocast(left):
        return left @ middle.mT @ right
    with torch.autocast(left.device.type, enabled=False):
        return sandwich(left, middle, right)


def _checked_hessian_product(input: Tensor, weight: Tensor, direction: Tensor) -> Tensor:
    """Jacobi's formula, differentiated. Its two terms cancel near a singular matrix."""
    cofactors = gradient(input, weight, False)
    inverse = gradient(input, torch.ones_like(weight), True)
    trace = (inverse * direction).sum((-2, -1), keepdim=True)
    result = (trace * cofactors - sandwich(cofactors, direction, inverse)).contiguous()

    size, *factor_sizes = (x.abs().amax((-2, -1)) for x in (result, cofactors, direction, inverse))
    limits = torch.finfo(size.dtype)
    accurate = torch.stack(factor_sizes).prod(0) * limits.eps**0.25 <= size
    in_range = size.isfinite() & ((factor_sizes[0] >= limits.tiny / limits.eps) | (weight == 0))
    rest = ~(accurate & in_range)
    result[rest] = _by_replacing_rows(input[rest], weight[rest], [direction[rest]])
    return result


def _fake_factors(input: Tensor) -> tuple[Tensor, ...]:
    batch = input.shape[:-2]
    return (
        input.new_empty(input.shape).mT,
        input.new_empty(input.shape[:-1], dtype=torch.int32),
        input.new_empty(batch, dtype=torch.bool),
        input.new_empty(batch),
        input.new_empty(batch, dtype=input.dtype.to_real()),
    )


def _reference_factor(input: Tensor) -> tuple[Tensor, ...]:
    lu, *others = reference.factor(input)
    return lu, *(other.contiguous() for other in others)


_det_kernel = define("det_forward(Tensor input) -> Tensor", lambda x: x.new_empty(x.shape[:-2]))
_slogdet_kernel = define(
    "slogdet_forward(Tensor input) -> (Tensor, Tensor)",
    lambda x: (x.new_empty(x.shape[:-2]), x.new_empty(x.shape[:-2])),
)
_gradient_kernel = define(
    "det_backward(Tensor input, Tensor weight, bool log) -> Tensor", lambda x, *_: dense_like(x)
)
_factor = define(
    "det_lu(Tensor input) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake_factors,
    _reference_factor,
)
_gradient_from_factors = define(
    "det_lu_backward(Tensor input, Tensor weight, bool log, Tensor lu, Tensor pivots, "
    "Tensor trusted, Tensor mantissa, Tensor exponent) -> Tensor",
    lambda x, *_: dense_like(x),
    lambda x, weight, log, *lu: reference.gradient(
        x, reference.Factors(*lu), weight, log
    ).contiguous(),
)
_hessian_product = define(
    "det_hessian_product(Tensor input, Tensor weight, Tensor direction) -> Tensor",
    lambda x, *_: dense_like(x),
    _checked_hessian_product,
)
