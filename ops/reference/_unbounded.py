"""Elimination on numbers whose exponent has no bounds: slow, but nothing overflows.

csrc/det/rescue.h is the same algorithm for the kernels.
"""

from math import inf, log2
from typing import NamedTuple

import torch
from torch import Tensor

_EXPONENT_OF_ZERO = -1e9


class Unbounded(NamedTuple):
    """`mantissa * 2**exponent`. The exponent is a whole number held in a real float."""

    mantissa: Tensor
    exponent: Tensor

    @staticmethod
    def of(values: Tensor, exponent: Tensor | float = 0.0) -> "Unbounded":
        """Split `values * 2**exponent` so that the mantissa is near 1, or 0."""
        if values.is_complex():
            size = torch.maximum(values.real.abs(), values.imag.abs())
            shift = torch.frexp(size).exponent.to(size.dtype)
            mantissa = Unbounded(values, -shift).value()
        else:
            mantissa, shift = torch.frexp(values)
            shift = shift.to(values.dtype)
        return Unbounded(mantissa, (shift + exponent).masked_fill_(values == 0, _EXPONENT_OF_ZERO))

    def value(self) -> Tensor:
        """The nearest ordinary float."""
        if self.mantissa.is_complex():  # a complex product would turn inf * 0j into NaN
            parts = (self.mantissa.real, self.mantissa.imag)
            return torch.complex(*(Unbounded(part, self.exponent).value() for part in parts))
        # Three finite factors reach from the smallest subnormal to beyond the largest float.
        reach = int(-2.5 * log2(torch.finfo(self.mantissa.dtype).tiny))
        exponent = self.exponent.clamp(-reach, reach)
        third = (exponent / 3).trunc()
        factor = third.exp2()
        return self.mantissa * factor * factor * (exponent - 2 * third).exp2()

    def times(self, other: "Unbounded") -> "Unbounded":
        return Unbounded(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def over(self, other: "Unbounded") -> "Unbounded":
        return Unbounded.of(self.mantissa / other.mantissa, self.exponent - other.exponent)

    def minus(self, other: "Unbounded") -> "Unbounded":
        top = torch.maximum(self.exponent, other.exponent)
        left, right = (x.mantissa * (x.exponent - top).exp2() for x in (self, other))
        return Unbounded(left - right, top)

    def at(self, *index: Tensor | slice | None) -> "Unbounded":
        return Unbounded(self.mantissa[index], self.exponent[index])

    def put(self, source: "Unbounded", *index: Tensor | slice) -> None:
        self.mantissa[index], self.exponent[index] = source


def det_and_cofactors(matrices: Tensor) -> tuple[Unbounded, Unbounded]:
    """The determinants (b,) and cofactor matrices (b, n, n) of finite `matrices`, at any rank.

    Fraction-free (Bareiss) Gauss-Jordan elimination with complete pivoting. Every entry stays a
    minor of the input, so small integers give exact results, and the last pivot is never a
    divisor, so it may be zero.
    """
    count, n, _ = matrices.shape
    table = Unbounded.of(matrices)
    # Pivots are compared as if rows and columns had been brought to one scale.
    handicap = table.exponent.amax(2, keepdim=True)
    handicap = handicap + (table.exponent - handicap).amax(1, keepdim=True)

    batch, every = torch.arange(count), slice(None)
    column_of_row, row_of_column = torch.full((2, count, n), -1)
    pivot = Unbounded.of(matrices.new_ones(count))
    deficient = torch.zeros(count, dtype=torch.bool)  # rank below n - 1: every cofactor is zero
    for _ in range(n):
        previous = pivot
        deficient |= previous.mantissa == 0
        if deficient.all():
            break
        score = table.exponent + table.mantissa.abs() - handicap
        score.masked_fill_(table.mantissa == 0, _EXPONENT_OF_ZERO)
        score.masked_fill_((column_of_row[:, :, None] >= 0) | (row_of_column[:, None] >= 0), -inf)
        best = score.flatten(1).argmax(1)
        r, c = best // n, best % n
        column_of_row[batch, r], row_of_column[batch, c] = c, r

        pivot, row, column = table.at(batch, r, c), table.at(batch, r), table.at(batch, every, c)
        kept = table.times(pivot.at(every, None, None))
        removed = column.at(every, every, None).times(row.at(every, None))
        table = kept.minus(removed).over(previous.at(every, None, None))
        table.put(row, batch, r)
        table.put(Unbounded(-column.mantissa, column.exponent), batch, every, c)
        table.put(previous, batch, r, c)

    inversions = (column_of_row[:, :, None] > column_of_row[:, None]).triu().sum((1, 2))
    sign = 1 - 2 * (inversions % 2)
    table = table.at(batch[:, None, None], row_of_column[:, None], column_of_row[:, :, None])
    det = torch.where(deficient, 0, sign * pivot.mantissa)
    cofactors = torch.where(deficient[:, None, None], 0, sign[:, None, None] * table.mantissa)
    return (
        Unbounded.of(det, pivot.exponent),
        Unbounded.of(cofactors, table.exponent),
    )
