"""Ops that act on each element, with NumPy's broadcasting."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusezoo.autograd.graph import Array
from fusezoo.autograd.tensor import Operand, Tensor, TensorOp, as_tensors, either


class Cast(TensorOp):
    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = dtype

    def compute(self, a: Array) -> ArrayLike:
        return a.astype(self.dtype, copy=False)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return out_grad


class Add(TensorOp):
    def compute(self, a: Array, b: Array) -> ArrayLike:
        return a + b

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor, Tensor]:
        return out_grad, out_grad


class Subtract(TensorOp):
    def compute(self, a: Array, b: Array) -> ArrayLike:
        return a - b

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor, Tensor]:
        return out_grad, -out_grad


class Negate(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return -a

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return -out_grad


class Multiply(TensorOp):
    def compute(self, a: Array, b: Array) -> ArrayLike:
        return a * b

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = node.inputs
        return out_grad * b if a.requires_grad else None, out_grad * a if b.requires_grad else None


class Divide(TensorOp):
    def compute(self, a: Array, b: Array) -> ArrayLike:
        return a / b

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = node.inputs
        return (
            out_grad / b if a.requires_grad else None,
            # Not a / b**2: the square leaves the dtype's range long before the answer does.
            -out_grad * (node / b) if b.requires_grad else None,
        )


class Power(TensorOp):
    def compute(self, base: Array, exponent: Array) -> ArrayLike:
        return base**exponent

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor | None, Tensor | None]:
        base, exponent = node.inputs
        base_grad = exponent_grad = None
        if base.requires_grad:
            # x**0 is flat even where 1 / x is infinite.
            flat = (exponent.numpy() == 0) & (abs(base.numpy()) < np.finfo(base.dtype).tiny)
            base_grad = out_grad * exponent * where(flat, 1, base) ** (exponent - 1)
        if exponent.requires_grad:
            # 0**y is flat although log(0) is infinite.
            flat = (base.numpy() == 0) & (exponent.numpy() >= 0)
            exponent_grad = out_grad * node * log(where(flat, 1, Cast(node.dtype)(base)))
        return base_grad, exponent_grad


class Where(TensorOp):
    def __init__(self, condition: ArrayLike) -> None:
        self.condition = np.array(condition, dtype=bool)

    def compute(self, a: Array, b: Array) -> ArrayLike:
        return np.where(self.condition, a, b)

    def gradient(self, out_grad: Tensor, node: Tensor) -> tuple[Tensor, Tensor]:
        return self(out_grad, 0), self(0, out_grad)


class Log(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return np.log(a)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return divide(out_grad, node.inputs[0])


class Exp(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return np.exp(a)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return out_grad * node


class Sqrt(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return np.sqrt(a)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return out_grad / (2 * node)


class Absolute(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return np.abs(a)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        return multiply(out_grad, np.sign(node.inputs[0].numpy()))


class Sigmoid(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        one, small = np.ones_like(a), np.exp(-abs(a))
        return np.asarray(np.where(a >= 0, one, small) / (one + small))

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        # Not s * (1 - s), which is zero as soon as s rounds to 1.
        return out_grad * node * sigmoid(-node.inputs[0])


class Tanh(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return np.tanh(a)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        doubled = 2 * node.inputs[0]
        return out_grad * 4 * sigmoid(doubled) * sigmoid(-doubled)


class Erf(TensorOp):
    def compute(self, a: Array) -> ArrayLike:
        return np.array([math.erf(x) for x in a.ravel().tolist()], a.dtype).reshape(a.shape)

    def gradient(self, out_grad: Tensor, node: Tensor) -> Tensor:
        (a,) = node.inputs
        return out_grad * (2 / math.sqrt(math.pi)) * exp(-a * a)


def add(a: Operand, b: Operand) -> Tensor:
    return Add()(a, b)


def add_scalar(a: Operand, scalar: float) -> Tensor:
    return Add()(a, scalar)


def negate(a: Operand) -> Tensor:
    return Negate()(a)


def multiply(a: Operand, b: Operand) -> Tensor:
    return Multiply()(a, b)


def mul_scalar(a: Operand, scalar: float) -> Tensor:
    return Multiply()(a, scalar)


def divide(a: Operand, b: Operand) -> Tensor:
    return Divide()(a, b)


def divide_scalar(a: Operand, scalar: float) -> Tensor:
    return Divide()(a, scalar)


def power_scalar(a: Operand, scalar: float) -> Tensor:
    return Power()(a, scalar)


def where(condition: ArrayLike, a: Operand, b: Operand) -> Tensor:
    """`a` where the boolean array `condition` holds, and `b` elsewhere."""
    return Where(condition)(a, b)


def log(a: Operand) -> Tensor:
    return Log()(a)


def exp(a: Operand) -> Tensor:
    return Exp()(a)


def sqrt(a: Operand) -> Tensor:
    return Sqrt()(a)


def absolute(a: Operand) -> Tensor:
    """Its derivative at 0 is 0."""
    return Absolute()(a)


def relu(a: Operand) -> Tensor:
    (a,) = as_tensors(a)
    return where(a.numpy() <= 0, 0, a)


def sigmoid(a: Operand) -> Tensor:
    return Sigmoid()(a)


def tanh(a: Operand) -> Tensor:
    return Tanh()(a)


def erf(a: Operand) -> Tensor:
    return Erf()(a)


def softmax(a: Operand, dim: int = -1, *, axis: int | None = None) -> Tensor:
    """Over one axis, by default the last."""
    dim = either(None if dim == -1 else dim, axis, -1)
    powers = exp(_shift_to_zero_max(a, dim))
    return powers / powers.sum(dim, keepdims=True)


def log_softmax(a: Operand, dim: int = -1, *, axis: int | None = None) -> Tensor:
    dim = either(None if dim == -1 else dim, axis, -1)
    shifted = _shift_to_zero_max(a, dim)
    return shifted - log(exp(shifted).sum(dim, keepdims=True))


def _shift_to_zero_max(a: Operand, dim: int) -> Tensor:
    """Keeps exp in range. Softmax ignores a shift, so a constant one changes no derivative."""
    (a,) = as_tensors(a)
    with np.errstate(over="ignore"):
        return Subtract()(a, a.numpy().max(dim, keepdims=True, initial=-np.inf))
