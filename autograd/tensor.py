"""The Tensor that users hold. Its operators and methods only forward to the ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self._array.size != 1:
            raise ValueError(f"item: expected a tensor of one element, got shape {self.shape}")
        return self._array.item()

    def tolist(self) -> Any:
        return self._array.tolist()

    def __format__(self, spec: str) -> str:
        """`f"{loss:.3f}"` formats the one element, or each of several."""
        if not spec:
            return str(self)
        if self._array.size == 1:
            return format(self.item(), spec)
        each = {"all": lambda element: format(element, spec)}
        return np.array2string(self._array, separator=", ", formatter=each)  # type: ignore[arg-type]

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self._array)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return shapes.Index(key)(self)

    def _compare(self, holds: Callable[[Any, Any], Any], other: object) -> Tensor:
        """A boolean constant, element by element."""
        values = other._array if isinstance(other, Tensor) else other
        if np.asarray(values).dtype.kind not in "fiub":
            return NotImplemented  # type: ignore[no-any-return]
        return Tensor._wrap(holds(self._array, values))

    def __lt__(self, other: Operand) -> Tensor:
        return self._compare(np.less, other)

    def __le__(self, other: Operand) -> Tensor:
        return self._compare(np.less_equal, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self._compare(np.greater, other)

    def __ge__(self, other: Operand) -> Tensor:
        return self._compare(np.greater_equal, other)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._compare(np.equal, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._compare(np.not_equal, other)

    # By identity, as in torch: sets and dicts of tensors never get as far as asking ==.
    __hash__ = Value.__hash__

    def __and__(self, other: Operand) -> Tensor:
        return self._compare(np.bitwise_and, other)

    def __or__(self, other: Operand) -> Tensor:
        return self._compare(np.bitwise_or, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Tensor:
        return Tensor._wrap(~self._array)

    def all(self) -> bool:
        return bool(self._array.all())

    def any(self) -> bool:
        return bool(self._array.any())

    def __abs__(self) -> Tensor:
        return elementwise.absolute(self)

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

    @property
    def T(self) -> Tensor:
        """With the axes in reverse order, as in NumPy."""
        result = self
        for axis in range(self.ndim // 2):
            result = result.transpose((axis, -1 - axis))
        return result

    def reshape(self, shape: int | Sequence[int], *more_sizes: int) -> Tensor:
        return shapes.reshape(self, (*shapes.as_tuple(shape), *more_sizes))

    def broadcast_to(self, shape: int | Sequence[int]) -> Tensor:
        return shapes.broadcast_to(self, shape)

    def sum(self, dim: Axes = None, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return shapes.summation(self, dim, axis=axis, keepdims=keepdims)

    def mean(self, dim: Axes = None, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        total = self.sum(dim, axis=axis, keepdims=keepdims)
        return total / (self._array.size // max(total._array.size, 1))

    def max(self, dim: Axes = None, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The values alone, as in NumPy. Equal maxima share the gradient."""
        return shapes.extreme(np.max, self, either(dim, axis), keepdims)

    def min(self, dim: Axes = None, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return shapes.extreme(np.min, self, either(dim, axis), keepdims)

    def argmax(
        self, dim: int | None = None, *, axis: int | None = None, keepdims: bool = False
    ) -> Tensor:
        """An integer constant: the first position of the maximum."""
        return Tensor._wrap(np.argmax(self._array, either(dim, axis), keepdims=keepdims))

    def argmin(
        self, dim: int | None = None, *, axis: int | None = None, keepdims: bool = False
    ) -> Tensor:
        return Tensor._wrap(np.argmin(self._array, either(dim, axis), keepdims=keepdims))

    def abs(self) -> Tensor:
        return elementwise.absolute(self)

    def sqrt(self) -> Tensor:
        return elementwise.sqrt(self)

    def tanh(self) -> Tensor:
        return elementwise.tanh(self)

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


def either(dim: Any, axis: Any, default: int | None = None) -> Any:
    """The axis or axes, under torch's name or NumPy's."""
    if dim is not None and axis is not None:
        raise TypeError(f"dim and axis mean the same: give one of them, got {dim} and {axis}")
    return dim if dim is not None else default if axis is None else axis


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
