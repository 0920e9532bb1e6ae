"""Ops that move, repeat, pick or sum elements."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusezoo.autograd.graph import Array
from fusezoo.autograd.tensor import Axes, Operand, Tensor, TensorOp


def as_tuple(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))


class Rearrangement(TensorOp):
    """Does no arithmetic, so integers stay integers and can still serve as an index."""

    def __call__(self, *args: Operand) -> Tensor:
        (a,) = args
        return Tensor._from_op(self, (a,)) if isinstance(a, Tensor) else super().__call__(a)


class Transpose(Rearrangement):
    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = as_tuple(axes)
        if len(self.axes) != 2:
            raise ValueError(f"transpose: axes must be the two axes to swap, got {axes}")

    def compute(self, a: Array) -> ArrayLike:
        return a.swapaxes(*self.axes)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return self(out_grad)


class Reshape(Rearrangement):
    def __init__(self, shape: int | Sequence[int]) -> None:
        self.shape = as_tuple(shape)

    def compute(self, a: Array) -> ArrayLike:
        return a.reshape(self.shape)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return reshape(out_grad, node.inputs[0].shape)


class BroadcastTo(Rearrangement):
    def __init__(self, shape: int | Sequence[int]) -> None:
        self.shape = as_tuple(shape)

    def compute(self, a: Array) -> ArrayLike:
        return np.broadcast_to(a, self.shape)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return out_grad


class Summation(TensorOp):
    def __init__(self, axes: Axes, keepdims: bool) -> None:
        self.axes = None if axes is None else as_tuple(axes)
        self.keepdims = keepdims

    def compute(self, a: Array) -> ArrayLike:
        # NumPy adds rows one at a time, which in a narrow dtype soon loses the small terms.
        wide = np.promote_types(a.dtype, np.float64)
        total = np.asarray(a.sum(self.axes, wide, keepdims=True))
        return (total if self.keepdims else total.squeeze(self.axes)).astype(a.dtype)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        if self.axes is not None:
            summed = {axis % a.ndim for axis in self.axes}
            out_grad = out_grad.reshape([1 if i in summed else n for i, n in enumerate(a.shape)])
        return out_grad.broadcast_to(a.shape)


class Index(Rearrangement):
    def __init__(self, key: Any) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        # Copied, so that changing an index array later cannot change the gradient.
        self.key = tuple(p.numpy() if isinstance(p, Tensor) else copy.deepcopy(p) for p in parts)

    def compute(self, a: Array) -> ArrayLike:
        return np.asarray(a[self.key])

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return Scatter(self, node.inputs[0].shape)(out_grad)


class Scatter(TensorOp):
    """Adds elements back into the places that `index` takes them from."""

    def __init__(self, index: Index, shape: tuple[int, ...]) -> None:
        self.index = index
        self.shape = shape

    def compute(self, a: Array) -> ArrayLike:
        total = np.zeros(self.shape, a.dtype)
        np.add.at(total, self.index.key, a)
        return total

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return self.index(out_grad)


def transpose(a: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """Swaps two axes, by default the last two."""
    return Transpose((-2, -1) if axes is None else axes)(a)


def reshape(a: Operand, shape: int | Sequence[int]) -> Tensor:
    return Reshape(shape)(a)


def broadcast_to(a: Operand, shape: int | Sequence[int]) -> Tensor:
    return BroadcastTo(shape)(a)


def summation(a: Operand, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Sums over one axis, several, or by default all."""
    return Summation(axes, keepdims)(a)
