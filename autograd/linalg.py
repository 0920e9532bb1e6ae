"""Matrix products and determinants, over any batch shape."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fusezoo.autograd import elementwise, shapes
from fusezoo.autograd.graph import Array
from fusezoo.autograd.tensor import Operand, Tensor, TensorOp, as_tensors


class MatMul(TensorOp):
    """The product of two batches of matrices; `matmul` makes matrices of vectors."""

    def compute(self, a: Array, b: Array) -> ArrayLike:
        return a @ b

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor, Tensor]:
        a, b = node.inputs
        return out_grad @ b.transpose(), a.transpose() @ out_grad


class Det(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        sign, logabsdet = _slogdet(a)
        return np.asarray(sign * np.exp(logabsdet), a.dtype)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return out_grad[..., None, None] * Cofactors()(node.inputs[0])


class Cofactors(TensorOp):
    """The gradient of det. Unlike det(A) * inv(A).T, it exists at every rank."""

    def compute(self, a: Array) -> ArrayLike:
        usable = np.isfinite(a).all((-2, -1), keepdims=True)
        u, singular_values, vt = np.linalg.svd(np.where(usable, a, 0).astype(np.float64))
        others = np.where(np.eye(a.shape[-1], dtype=bool), 1, singular_values[..., None, :])
        with np.errstate(divide="ignore"):
            products = np.exp(np.log(others).sum(-1))
        orientation = np.sign(np.linalg.det(u @ vt))[..., None, None]
        cofactors = orientation * (u * products[..., None, :]) @ vt
        return np.where(usable, cofactors, np.nan).astype(a.dtype)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        # Each cofactor is the signed det of a minor, so its gradient is that minor's cofactors.
        (a,) = node.inputs
        n = a.shape[-1]
        if n <= 1:
            return out_grad * 0
        without = np.array([np.delete(np.arange(n), i) for i in range(n)])
        minors = shapes.Index((..., without[:, None, :, None], without[None, :, None, :]))
        signs = (-1) ** np.indices((n, n)).sum(0)
        return shapes.Scatter(minors, a.shape)(
            (out_grad * signs)[..., None, None] * self(minors(a))
        )


class LogAbsDet(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return np.asarray(_slogdet(a)[1], a.dtype)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        # A singular matrix that does not affect the output gets 0, not 0 * NaN.
        unused = (out_grad.numpy() == 0) & ~np.isfinite(node.numpy())
        a = elementwise.where(unused[..., None, None], np.eye(a.shape[-1], dtype=a.dtype), a)
        return out_grad[..., None, None] * Inverse()(a).transpose()


class Inverse(TensorOp):
    """NaN for a singular matrix, and for that matrix only."""

    def compute(self, a: Array) -> ArrayLike:
        regular = np.isfinite(_slogdet(a)[1])[..., None, None]
        inverse = np.linalg.inv(np.where(regular, a.astype(np.float64), np.eye(a.shape[-1])))
        return np.where(regular, inverse, np.nan).astype(a.dtype)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return -node.transpose() @ out_grad @ node.transpose()


class SignAndLogAbsDet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _slogdet(a: Array) -> tuple[Array, Array]:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a determinant needs square matrices (..., n, n), got shape {a.shape}")
    with np.errstate(invalid="ignore"):
        sign, logabsdet = np.linalg.slogdet(a.astype(np.float64))
    has_nan = np.isnan(a).any((-2, -1))
    return np.where(has_nan, np.nan, sign), np.where(has_nan, np.nan, logabsdet)


def matmul(a: Operand, b: Operand) -> Tensor:
    """As `numpy.matmul`: batch axes broadcast, and either side may be a vector."""
    a, b = as_tensors(a, b)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    return MatMul()(a, b)


def det(a: Operand) -> Tensor:
    """The determinant of each matrix. Its derivatives are right at singular matrices too."""
    return Det()(a)


def slogdet(a: Operand) -> SignAndLogAbsDet:
    """The sign and the log of the absolute determinant: `(0, -inf)` for a singular matrix."""
    (a,) = as_tensors(a)
    sign = Tensor(_slogdet(a.numpy())[0], dtype=a.dtype, requires_grad=False)
    return SignAndLogAbsDet(sign, LogAbsDet()(a))
