"""Determinants as layers, and heads that are antisymmetric in the rows of their input."""

import math
from typing import get_args

import torch
from torch import Tensor, nn

from fusezoo.ops._core.checks import check_choice, check_size
from fusezoo.ops.det import SingularGrad, SlogDetResult, det, round_like, slogdet
from fusezoo.ops.reference._precision import widened

__all__ = ["Det", "DetHead", "SlogDet", "SlogDetHead"]


class Det(nn.Module):
    """fusezoo.ops.det as a layer: (..., n, n) -> (...)."""

    def __init__(self, singular_grad: SingularGrad = "exact") -> None:
        super().__init__()
        check_choice("Det", "singular_grad", singular_grad, get_args(SingularGrad))
        self.singular_grad = singular_grad

    def forward(self, input: Tensor) -> Tensor:
        return det(input, singular_grad=self.singular_grad)

    def extra_repr(self) -> str:
        return f"singular_grad={self.singular_grad!r}"


class SlogDet(nn.Module):
    """fusezoo.ops.slogdet as a layer: (..., n, n) -> (sign, logabsdet)."""

    def forward(self, input: Tensor) -> SlogDetResult:
        return slogdet(input)


class _Head(nn.Module):
    def __init__(
        self,
        in_features: int,
        n: int,
        k: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("n", n), ("k", k)):
            check_size(type(self).__name__, name, size)
        self.in_features, self.n, self.k = in_features, n, k
        self.projection = nn.Linear(in_features, k * n, bias, device, dtype)

    def matrices(self, features: Tensor, envelope: Tensor | None = None) -> Tensor:
        """(..., n, in_features) -> (..., k, n, n). Row i of each comes from row i of `features`.

        `envelope` multiplies the matrices entry by entry, and must broadcast to their shape.
        """
        name, expected = type(self).__name__, (self.n, self.in_features)
        if not isinstance(features, Tensor):
            raise TypeError(f"{name}: features must be a Tensor, got {type(features).__name__}")
        if features.shape[-2:] != expected:
            raise ValueError(
                f"{name}: features must have shape (..., {self.n}, {self.in_features}), "
                f"got {tuple(features.shape)}"
            )
        matrices: Tensor = (
            self.projection(features).unflatten(-1, (self.k, self.n)).transpose(-2, -3)
        )
        if envelope is None:
            return matrices
        sizes = zip(reversed(envelope.shape), reversed(matrices.shape), strict=False)
        if envelope.dim() > matrices.dim() or any(a != 1 and a != b for a, b in sizes):
            raise ValueError(
                f"{name}: envelope must broadcast to {tuple(matrices.shape)}, "
                f"got {tuple(envelope.shape)}"
            )
        return matrices * envelope

    def extra_repr(self) -> str:
        return f"n={self.n}, k={self.k}"


class DetHead(_Head):
    """Projects features (..., n, in_features) to k matrices of n x n and sums their determinants.

    The projection can give each term any weight and sign, so the sum needs no weights of its own.
    """

    def forward(self, features: Tensor, envelope: Tensor | None = None) -> Tensor:
        matrices = self.matrices(features, envelope)
        return round_like(det(widened(matrices)).sum(-1), matrices)


class SlogDetHead(_Head):
    """The (sign, logabsdet) of the sum that DetHead gives, even where that sum is out of range.

    A singular term adds nothing to the value, and its cofactors to the gradient, as it should.
    """

    def forward(self, features: Tensor, envelope: Tensor | None = None) -> SlogDetResult:
        matrices = self.matrices(features, envelope)
        result = _slogdet_of_sum(widened(matrices))
        return SlogDetResult(*(round_like(part, matrices) for part in result))


def _slogdet_of_sum(matrices: Tensor) -> SlogDetResult:
    """A signed log-sum-exp over (..., k, n, n), with the shift applied to the matrices.

    The exponential of a singular term's logabsdet would have lost that term's gradient.
    """
    k, n = matrices.shape[-3:-1]
    if k == 1:
        return slogdet(matrices.squeeze(-3))
    largest = slogdet(matrices.detach()).logabsdet.amax(-1, keepdim=True)
    exponent = (largest / math.log(2)).nan_to_num(0, 0, 0).round()
    # Each row gives up a whole power of two, which rounds nothing.
    limit = -math.log2(torch.finfo(matrices.dtype).tiny)
    shifts = ((exponent + torch.arange(n, device=matrices.device)) / n).floor().clamp(-limit, limit)
    total = det(matrices * (-shifts).exp2()[..., None, :, None]).sum(-1)
    sign, log = slogdet(total[..., None, None])
    return SlogDetResult(sign, log + shifts.sum(-1) * math.log(2))
