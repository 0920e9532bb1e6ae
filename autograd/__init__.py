"""A small reverse-mode autograd engine that imports only NumPy."""

# First: it imports the op modules once the classes that they need exist.
from fusezoo.autograd.tensor import Tensor, TensorOp

# isort: split
from fusezoo.autograd.backward import compute_gradient_of_variables
from fusezoo.autograd.checking import gradcheck
from fusezoo.autograd.elementwise import (
    add,
    add_scalar,
    divide,
    divide_scalar,
    erf,
    exp,
    log,
    log_softmax,
    mul_scalar,
    multiply,
    negate,
    power_scalar,
    relu,
    sigmoid,
    softmax,
    sqrt,
    tanh,
    where,
)
from fusezoo.autograd.graph import Op, Value, find_topo_sort, no_grad
from fusezoo.autograd.linalg import det, matmul, slogdet
from fusezoo.autograd.shapes import broadcast_to, concatenate, reshape, stack, summation, transpose

# Not in __all__, where `import *` would let them hide Python's own.
abs, max, min = Tensor.abs, Tensor.max, Tensor.min
argmax, argmin = Tensor.argmax, Tensor.argmin

__all__ = [
    "Op",
    "Tensor",
    "TensorOp",
    "Value",
    "add",
    "add_scalar",
    "broadcast_to",
    "compute_gradient_of_variables",
    "concatenate",
    "det",
    "divide",
    "divide_scalar",
    "erf",
    "exp",
    "find_topo_sort",
    "gradcheck",
    "log",
    "log_softmax",
    "matmul",
    "mul_scalar",
    "multiply",
    "negate",
    "no_grad",
    "power_scalar",
    "relu",
    "reshape",
    "sigmoid",
    "slogdet",
    "softmax",
    "sqrt",
    "stack",
    "summation",
    "tanh",
    "transpose",
    "where",
]
