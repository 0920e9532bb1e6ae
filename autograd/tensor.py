"""The Tensor that users hold. Its operators and methods only forward to the ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusezoo.autograd.graph import Array, Op, Value

Operand: TypeAlias = "Tensor | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None


class Tensor(Value):
    """An array that remembers how it was computed.

    The data is copied. Integers become float64 unless `requires_grad` is false.
    """

    # Makes `array + tensor` and `array @ tensor` call our reflected operators.
    __array_ufunc__ = None

    grad: Tensor | None = None

    def __init__(
        self, array: Operand, *, dtype: DTypeLike | None = None, requires_grad: bool = True
    ) -> None:
        data = np.asarray(array._array if isinstance(array, Tensor) else array)
        if data.dtype.kind not in "fiub":
            raise TypeError(f"Tensor: expected real numbers, got data of dtype {data.dtype}")
        if dtype is None:
            dtype = np.float64 if requires_grad and data.dtype.kind != "f" else data.dtype
        if np.dtype(dtype).kind not in ("f" if requires_grad else "fiub"):
            raise TypeError(
                f"Tensor: got dtype {np.dtype(dtype)}, expected a floating one "
                "(or an integer one with requires_grad=False)"
            )
        super().__init__(data.astype(dtype), requires_grad)

    @classmethod
    def from_numpy(
        cls, array: Array, dtype: DTypeLike | None = None, *, requires_grad: bool = True
    ) -> Tensor:
        return cls(array, dtype=dtype, requires_grad=requires_grad)

    def numpy(self) -> Array:
        """A copy of the data."""
        return self._array.copy()

    def detach(self) -> Tensor:
        """The same data as a constant, outside any graph."""
        return Tensor._wrap(self._array)

    @property
    def data(self) -> Tensor:
        """The detached data. Setting it keeps this tensor's shape and dtype."""
        return self.detach()

    @data.setter
    def data(self, value: Operand) -> None:
        new = Tensor(value, dtype=self.dtype, requires_grad=False)
        if new.shape != self.shape:
            raise ValueError(f"data: got shape {new.shape}, expected the tensor's {self.shape}")
        self._replace_array(new._array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    def backward(self, out_grad: Operand | None = None, *, create_graph: bool = False) -> None:
        """Adds to `.grad` throughout the graph; `out_grad` defaults to ones.

        With `create_graph` the gradients have graphs of their own, for higher derivatives.
        """
        backward.compute_gradient_of_variables(self, out_grad, create_graph=create_graph)

    def __repr__(self) -> str:
        data = np.array2string(self._array, separator=", ", prefix="Tensor(")
        return f"Tensor({data}, dtype={self.dtype}, requires_grad={self.requires_grad})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self.requires_grad:
            raise TypeError("NumPy would lose this Tensor's gradient: call .numpy() or .detach()")
        return np.array(self._array, dtype=dtype)

    def __float__(self) -> float:
        return float(self._array.item())

    def __bool__(self) -> bool:
        return bool(self._array)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return shapes.Index(key)(self)

    def __neg__(self) -> Tensor:
        return elementwise.negate(self)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise.add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise.Subtract()(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise.Subtract()(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise.multiply(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise.multiply(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise.divide(other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return elementwise.Power()(self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return elementwise.Power()(other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return linalg.matmul(other, self)

    def matmul(self, other: Operand) -> Tensor:
        return linalg.matmul(self, other)

    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        return shapes.transpose(self, axes)

    def reshape(self, shape: int | Sequence[int], *more_sizes: int) -> Tensor:
        return shapes.reshape(self, (*shapes.as_tuple(shape), *more_sizes))

    def broadcast_to(self, shape: int | Sequence[int]) -> Tensor:
        return shapes.broadcast_to(self, shape)

    def sum(self, dim: Axes = None, *, keepdims: bool = False) -> Tensor:
        return shapes.summation(self, dim, keepdims=keepdims)

    def mean(self, dim: Axes = None, *, keepdims: bool = False) -> Tensor:
        total = self.sum(dim, keepdims=keepdims)
        return total / (self._array.size // max(total._array.size, 1))

    def log(self) -> Tensor:
        return elementwise.log(self)

    def exp(self) -> Tensor:
        return elementwise.exp(self)

    def relu(self) -> Tensor:
        return elementwise.relu(self)

    def sigmoid(self) -> Tensor:
        return elementwise.sigmoid(self)


class TensorOp(Op):
    """Subclass this with `compute` and `gradient`, then call an instance on Tensors."""

    def __call__(self, *args: Operand) -> Tensor:
        return Tensor._from_op(self, as_tensors(*args))


def as_tensors(*operands: Operand) -> tuple[Tensor, ...]:
    """Makes constants of arrays and scalars. Scalars and integers never widen a float result."""
    tensors = [x if isinstance(x, Tensor) else Tensor(x, requires_grad=False) for x in operands]
    adapts = [np.isscalar(x) or t.dtype.kind != "f" for x, t in zip(operands, tensors, strict=True)]
    if not any(adapts):
        return tuple(tensors)
    fixed = [t.dtype for t, adapt in zip(tensors, adapts, strict=True) if not adapt]
    dtype = np.result_type(*fixed) if fixed else np.dtype(np.float64)
    return tuple(
        Tensor._wrap(t._array.astype(dtype)) if adapt else t
        for t, adapt in zip(tensors, adapts, strict=True)
    )


# These subclass TensorOp, so they can only be imported once it exists.
from fusezoo.autograd import backward, elementwise, linalg, shapes  # noqa: E402
