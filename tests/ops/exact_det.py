"""Oracles for determinants that share nothing with the code under test."""

from fractions import Fraction
from itertools import permutations

import torch


def exact_det(rows):
    """The determinant of a list of lists of numbers, as a Fraction."""
    rows, result = [[Fraction(entry) for entry in row] for row in rows], Fraction(1)
    while rows:
        index = next((i for i, row in enumerate(rows) if row[0]), None)
        if index is None:
            return Fraction(0)
        pivot, *top = rows.pop(index)
        result *= pivot * (-1) ** index
        rows = [
            [a - lead / pivot * b for a, b in zip(row, top, strict=True)] for lead, *row in rows
        ]
    return result


def exact_cofactors(rows):
    def minor(i, j):
        return exact_det([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])

    return [[(-1) ** (i + j) * minor(i, j) for j in range(len(rows))] for i in range(len(rows))]


def rounded(exact, dtype):
    """Fractions, or nested lists of them, as a tensor. What is too large becomes infinite."""
    if isinstance(exact, list):
        return torch.stack([rounded(part, dtype) for part in exact])
    if abs(exact) > torch.finfo(dtype).max:
        return torch.tensor(torch.inf if exact > 0 else -torch.inf, dtype=dtype)
    return torch.tensor(float(exact), dtype=dtype)


def leibniz_det(matrices):
    """det as a polynomial in torch ops, so that autograd gets every derivative right."""
    n = matrices.shape[-1]
    orders = torch.tensor(list(permutations(range(n))), device=matrices.device)
    inversions = (orders[:, :, None] > orders[:, None]).triu().sum((1, 2))
    terms = 1 - 2 * (inversions % 2)
    for row in range(n):
        terms = terms * matrices[..., row, :].index_select(-1, orders[:, row])
    return terms.sum(-1)


def of_rank(rank, n, dtype=torch.float64):
    """A random matrix of small integers, whose rank is at most `rank` with no rounding."""

    def integers(*shape):
        parts = torch.randint(-3, 4, (2, *shape)).to(dtype)
        return parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]

    return integers(n, rank) @ integers(rank, n)


def value_and_gradient(function, input, weight=None):
    input = input.detach().requires_grad_()
    value = function(input)
    weight = torch.ones_like(value) if weight is None else weight
    return value.detach().cpu(), torch.autograd.grad(value, input, weight)[0].cpu()
