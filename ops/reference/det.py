"""Determinants and their first derivatives in plain torch: real or complex, of any size.

torch's LU does the work. A matrix whose pivots show that it is singular, or that something may
have overflowed or underflowed, is done again on a slow path. These functions give values only:
ops/det/derivatives.py differentiates them.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fusezoo.ops.reference._unbounded import Unbounded, det_and_cofactors

# Unbounded elimination is slow, so a float64 LU is believed first: above the one order when it
# meets a zero pivot, and above the other whenever its pivots are in range.
_MEDIUM, _LARGE = 16, 128
# With entries within 2**±200, a zero pivot is no underflow, and 2**-600 is as good as zero.
_TAME, _NEGLIGIBLE = 2.0**200, 2.0**-600
# From order 150 MKL starts threads within torch's threads over the batch. Once
# `torch.set_num_threads` has been called, that hangs or gives garbage (pytorch/pytorch#141358).
_LARGEST_BATCHED = 128


class Factors(NamedTuple):
    """The LU factors of the transposed matrices, and the determinant."""

    lu: Tensor
    pivots: Tensor
    trusted: Tensor  # where the factors can be solved with
    mantissa: Tensor
    exponent: Tensor


def factor(matrices: Tensor) -> Factors:
    """Factor `matrices` (..., n, n), n > 0. The determinant is right even where not `trusted`."""
    factors = _from_lu(matrices, *_lu(matrices))
    if not factors.trusted.all():
        doubtful = ~factors.trusted
        mantissa, exponent = _slow_det(_widened(matrices[doubtful]))
        factors.mantissa[doubtful] = mantissa.to(factors.mantissa)
        factors.exponent[doubtful] = exponent.to(factors.exponent)
    return factors


def det(factors: Factors) -> Tensor:
    return Unbounded(factors.mantissa, factors.exponent).value()


def slogdet(factors: Factors) -> tuple[Tensor, Tensor]:
    size = factors.mantissa.abs()
    sign = torch.where(size == 0, 0, factors.mantissa / size)  # torch.sgn turns NaN into 0
    return sign, size.log().add(factors.exponent, alpha=math.log(2))


def gradient(matrices: Tensor, factors: Factors, weight: Tensor, log: bool) -> Tensor:
    """`weight` (...) times the cofactor matrix, or with `log` times the transposed inverse.

    The inverse of a singular matrix is NaN, but 0 under a weight of 0.
    """
    result, solved = _solve(factors, weight, log)
    if not solved.all():
        rest = ~solved
        slow = _slow_gradient(_widened(matrices[rest]), _widened(weight[rest]), log)
        result[rest] = slow.to(result)
    return result


def _lu(matrices: Tensor) -> tuple[Tensor, Tensor]:
    n = matrices.shape[-1]
    if matrices.is_cpu and n > _LARGEST_BATCHED and matrices.numel() > n * n:
        lus, orders = zip(*map(_lu, matrices), strict=True)
        return torch.stack([lu.mT for lu in lus]).mT, torch.stack(orders)
    # LAPACK is column-major, so the transpose of a contiguous matrix is the cheap one to factor.
    lu, pivots, _ = torch.linalg.lu_factor_ex(matrices.mT)
    return lu, pivots


def _smallest_safe(dtype: torch.dtype) -> float:
    """Beside a number of this size, whatever underflows is far below rounding."""
    limits = torch.finfo(dtype)
    return limits.tiny / limits.eps**2


def _from_lu(matrices: Tensor, lu: Tensor, pivots: Tensor) -> Factors:
    diagonal = lu.diagonal(0, -2, -1)
    size = diagonal.abs()
    safe = _smallest_safe(size.dtype)
    parts = (matrices.real, matrices.imag) if matrices.is_complex() else (matrices,)
    floor = reduce(torch.maximum, (x.abs().amax((-2, -1)) for x in parts)).clamp_(min=1).mul_(safe)
    trusted = (size.amin(-1) >= floor) & (size.amax(-1) <= 1 / safe)

    # Each pivot gives up the power of two that keeps the running product near 1.
    exponents = size.log2().cumsum(-1).round_()
    shifts = exponents.diff(prepend=torch.zeros_like(exponents[..., :1]))
    unmoved = pivots == torch.arange(1, lu.shape[-1] + 1, device=lu.device)
    scaled = torch.where(unmoved, diagonal, -diagonal) / shifts.exp2_()
    mantissa = scaled.cumprod(-1)[..., -1]
    return Factors(lu, pivots, trusted, mantissa.clone(), exponents[..., -1].clone())


def _solve(factors: Factors, weight: Tensor, log: bool) -> tuple[Tensor, Tensor]:
    """The gradient from the LU factors, and where it is right."""
    scale = Unbounded.of(weight)
    if not log:
        scale = scale.times(Unbounded(factors.mantissa, factors.exponent))
    # Solving at the scale of the answer, where that is safe, keeps its small entries.
    early = scale.exponent.clamp(-16, -math.log2(_smallest_safe(scale.exponent.dtype)))
    diagonal = (scale.mantissa * early.exp2()).conj()[..., None].expand(factors.pivots.shape)
    result = torch.linalg.lu_solve(factors.lu, factors.pivots, diagonal.diag_embed(), adjoint=True)
    result = result.mH.resolve_conj()
    solved = factors.trusted & result.sum((-2, -1)).isfinite()
    late = scale.exponent - early
    if not late.is_cpu or late.any():  # asking would make the host wait
        result = Unbounded(result, late[..., None, None]).value()
    return result, solved


def _widened(values: Tensor) -> Tensor:
    # The slow path is a long chain of small ops in float64, which suits no accelerator.
    return values.cpu().to(torch.promote_types(values.dtype, torch.float64))


def _idle_lines(matrices: Tensor) -> Tensor:
    """How many rows, or columns, are zero or repeat another. Each costs its matrix a rank."""
    counts, key = [], torch.linspace(1, 2, matrices.shape[-1], dtype=torch.float64).log1p()
    for lines in (matrices, matrices.mT):
        lines = lines.take_along_dim((lines * key).sum(2, keepdim=True).real.argsort(1), 1)
        idle = ~lines.any(2)
        idle[:, 1:] |= (lines[:, 1:] == lines[:, :-1]).all(2)
        counts.append(idle.sum(1))
    return torch.maximum(*counts)


def _second_try(matrices: Tensor) -> tuple[Factors, Tensor]:
    """Factors with each true zero pivot made negligible instead, and the ranks plainly lost."""
    n, (lu, pivots) = matrices.shape[-1], _lu(matrices)
    sizes = torch.cat([matrices, lu], -1).abs()
    tame = ((sizes == 0) | ((sizes < _TAME) & (sizes > 1 / _TAME))).flatten(1).all(1)
    zeros = (lu.diagonal(0, -2, -1) == 0) & tame[:, None] & (n > _MEDIUM)
    lost = (~lu.triu().any(2)).sum(1).clamp(min=1) * zeros.any(1)
    lu.diagonal(0, -2, -1).masked_fill_(zeros, _NEGLIGIBLE)
    factors = _from_lu(matrices, lu, pivots)
    factors.trusted.logical_and_((zeros.sum(1) == 1) | (n > _LARGE))
    return factors, lost


def _slow_det(matrices: Tensor) -> Unbounded:
    finite = matrices.isfinite().flatten(1).all(1)
    result = Unbounded.of(torch.where(finite, 0, math.nan).to(matrices.dtype))
    pending = (finite & (_idle_lines(matrices) == 0)).nonzero()[:, 0]
    if len(pending):
        factors, lost = _second_try(matrices[pending])
        result.put(Unbounded.of(factors.mantissa.where(lost == 0, 0), factors.exponent), pending)
        pending = pending[~factors.trusted & (lost == 0)]
        result.put(det_and_cofactors(matrices[pending])[0], pending)
    return result


def _slow_gradient(matrices: Tensor, weight: Tensor, log: bool) -> Tensor:
    result = torch.full_like(matrices, math.nan)
    finite = matrices.isfinite().flatten(1).all(1) & weight.isfinite()
    lost = _idle_lines(matrices)
    pending = finite & (weight != 0) & (lost < (1 if log else 2))
    if pending.any():
        factors, lost_in_lu = _second_try(matrices)
        found, solved = _solve(factors, weight, log)
        # What the negligible pivot leaves in place of a zero.
        noise = found.abs() < found.abs().amax((1, 2), keepdim=True) * _NEGLIGIBLE * _TAME
        found.masked_fill_(noise & (lost_in_lu > 0)[:, None, None], 0)
        lost = lost.maximum(lost_in_lu)
        pending &= lost < (1 if log else 2)
        result[pending & solved] = found[pending & solved]
        pending &= ~solved
    result[finite & ((weight == 0) | ((lost > 1) & (not log)))] = 0

    dets, cofactors = det_and_cofactors(matrices[pending])
    scale = Unbounded.of(weight[pending])
    if log:
        scale = scale.over(dets)
        scale.mantissa[dets.mantissa == 0] = math.nan
    result[pending] = cofactors.times(scale.at(slice(None), None, None)).value()
    return result
