"""An op in the form that the harness takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch

from fusezoo import ops

SEED = 7

# Around a vector and a warp; several rows a block; whole blocks, aligned and not; rows too wide
# for a GPU's registers, aligned and not; enough rows for several partial sums.
ROW_SHAPES = (
    *[(3, width) for width in (1, 2, 7, 31, 32, 33, 520)],
    (8,),
    (2, 3, 5, 24),
    *[(2, width) for width in (4095, 4096, 4099, 8192, 8200)],
    (700, 48),
)


# Each of these draws an operand from the shape of a test's case.


def like_input(shape):
    return torch.randn(shape, dtype=torch.float64)


def for_each_column(shape):
    return torch.randn(shape[-1])


def square_matrices(shape):
    """One for each row, well conditioned and of order 9 at most."""
    n = min(shape[-1], 9)
    rotations = torch.linalg.qr(like_input((*shape[:-1], n, n))).Q
    return (rotations * torch.empty(*shape[:-1], 1, n).uniform_(-0.5, 0.5).exp()).contiguous()


def targets(shape):
    """A class for each row, or -100 for a row to ignore."""
    classes = torch.randint(max(shape[-1], 1), shape[:-1])
    return classes.masked_fill(torch.rand(shape[:-1]) < 0.2, -100)


def mask(shape):
    """Boolean, and shared by the heads of a (batch, heads, rows, columns) input."""
    return torch.rand(shape[0], 1, *shape[2:]) < 0.8


def promoted(*dtypes):
    return reduce(torch.promote_types, dtypes)


@dataclass(frozen=True)
class Op:
    name: str
    # (ops or definitions, *data, *parameters, *constants, **dropout's keep mask) -> output(s).
    # The definitions get the constants as NumPy arrays.
    call: Callable
    kernels: tuple  # exactly these must run, in a forward and a backward pass
    data: tuple = (like_input,)  # in the dtype under test; the first dimension is a batch
    parameters: tuple = ()  # in a float dtype of their own
    constants: tuple = ()  # as they are drawn, with no gradient: targets, masks
    dims: int = 0  # how many the input must have, if it matters
    shapes: tuple = ROW_SHAPES  # where its kernels change their ways
    forward_kernels: tuple = ()  # without autograd, if not those of `kernels` less backward
    multiplies_by_library: bool = False  # which may cut its sums by the number of threads
    p: float = 0.0  # of its dropout
    dropped: Callable = lambda inputs: inputs[0]  # a tensor like the one that it drops from
    has_cuda_kernels: bool = True  # or else torch's op serves a GPU, and the emulator has nothing
    mixes_dtypes: bool = True  # or else its data must have one dtype
    follows_autocast: bool = False  # it casts its data, as a matrix product does
    output_dtype: Callable = promoted  # from those of the data
    float32_under_autocast: bool = False  # on a CPU
    # (inputs, results) -> the size of the terms that make up a gradient, where they may cancel.
    gradient_size: Callable = lambda inputs, found: 1
    normalizes_second_output: bool = False  # as it is stored, after its rounding

    def __call__(self, *tensors):
        if self.p and not torch.compiler.is_compiling():
            torch.manual_seed(SEED)
        return as_tuple(self.call(ops, *tensors))

    def runs_on(self, backend_name):
        return self.has_cuda_kernels or backend_name not in ("cuda", "emulator")

    def inputs(self, shape, dtype, device="cpu", parameter_dtype=None):
        if self.dims and len(shape) != self.dims:  # a test of every op asks for (..., width)
            shape = (math.prod(shape[:-1]), *range(2, self.dims), shape[-1])
        data = [draw(shape).to(dtype) for draw in self.data]
        parameters = [draw(shape).to(parameter_dtype or dtype) for draw in self.parameters]
        constants = [draw(shape).to(device) for draw in self.constants]
        return [tensor.to(device).requires_grad_() for tensor in data + parameters] + constants


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)
