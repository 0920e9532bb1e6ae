"""Ops that move, repeat, pick or sum elements."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusezoo.autograd import elementwise
from fusezoo.autograd.graph import Array
from fusezoo.autograd.tensor import Axes, Operand, Tensor, TensorOp, either


def as_tuple(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else [sizes]))


class Rearrangement(TensorOp):
    """Does no arithmetic, so integers stay integers and can still serve as an index."""

    def __call__(self, *args: Operand) -> Tensor:
        tensors = tuple(a for a in args if isinstance(a, Tensor))
        if len(tensors) == len(args) and len({a.dtype.kind for a in tensors}) == 1:
            return Tensor._from_op(self, tensors)
        return super().__call__(*args)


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


class Extreme(Rearrangement):
    """The maximum or minimum, keeping the axes. As in NumPy, a NaN wins."""

    def __init__(self, pick: Callable[..., Any], axes: tuple[int, ...] | None) -> None:
        self.pick, self.axes = pick, axes

    def compute(self, a: Array) -> ArrayLike:
        return np.asarray(self.pick(a, self.axes, keepdims=True))

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        a = node.inputs[0].numpy()
        chosen = (a == node.numpy()) | np.isnan(a)
        return elementwise.where(chosen, out_grad / chosen.sum(self.axes, keepdims=True), 0)


class Concatenate(Rearrangement):
    def __init__(self, axis: int) -> None:
        self.axis = axis

    def compute(self, *parts: Array) -> ArrayLike:
        return np.concatenate(parts, self.axis)

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor, ...]:
        before = (slice(None),) * (self.axis % node.ndim)
        edges = accumulate((part.shape[self.axis] for part in node.inputs), initial=0)
        return tuple(out_grad[(*before, slice(*span))] for span in pairwise(edges))


class Stack(Concatenate):
    def compute(self, *parts: Array) -> ArrayLike:
        return np.stack(parts, self.axis)

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor, ...]:
        before = (slice(None),) * (self.axis % node.ndim)
        return tuple(out_grad[(*before, position)] for position in range(len(node.inputs)))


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


def summation(
    a: Operand, axes: Axes = None, *, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """Sums over one axis, several, or by default all."""
    return Summation(either(axes, axis), keepdims)(a)


def extreme(pick: Callable[..., Any], a: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    axes = None if axes is None else as_tuple(axes)
    kept = Extreme(pick, axes)(a)
    return kept if keepdims else kept.reshape(kept.numpy().squeeze(axes).shape)


def concatenate(
    parts: Iterable[Operand], dim: int | None = None, *, axis: int | None = None
) -> Tensor:
    """Joins tensors along an axis that they have, by default the first."""
    return Concatenate(either(dim, axis, 0))(*parts)


def stack(parts: Iterable[Operand], dim: int | None = None, *, axis: int | None = None) -> Tensor:
    """Joins tensors of one shape along a new axis, by default the first."""
    return Stack(either(dim, axis, 0))(*parts)
