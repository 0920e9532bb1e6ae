"""Every differentiable op in one form, with its definition in the NumPy engine beside it.

An entry in OPS is all that an op needs for the tests of tests/ops/test_every_op*.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pytest
import torch

from fusezoo import autograd, ops
from fusezoo.ops._core import native
from tests.autograd import definitions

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
    p: float = 0.0  # of its dropout
    output_dtype: Callable = promoted  # from those of the data
    float32_under_autocast: bool = False  # on a CPU
    # (inputs, results) -> the size of the terms that make up a gradient, where they may cancel.
    gradient_size: Callable = lambda inputs, found: 1
    normalizes_second_output: bool = False  # as it is stored, after its rounding

    def __call__(self, *tensors):
        if self.p and not torch.compiler.is_compiling():
            torch.manual_seed(SEED)
        return as_tuple(self.call(ops, *tensors))

    def inputs(self, shape, dtype, device="cpu", parameter_dtype=None):
        if self.dims and len(shape) != self.dims:  # a test of every op asks for (..., width)
            shape = (math.prod(shape[:-1]), *range(2, self.dims), shape[-1])
        data = [draw(shape).to(dtype) for draw in self.data]
        parameters = [draw(shape).to(parameter_dtype or dtype) for draw in self.parameters]
        constants = [draw(shape).to(device) for draw in self.constants]
        return [tensor.to(device).requires_grad_() for tensor in data + parameters] + constants


def _dropout(library, x, keep=None):
    return ops.dropout(x, 0.25) if keep is None else x * (keep / 0.75)


def _picked(library, x, weight, kept, classes, columns):
    """Takes what a loss and an attention take, so that those ways through here stay tested."""
    hits = kept & (classes[..., None] == columns)
    return (library.rms_norm(x, x.shape[-1], weight, 1e-3) * hits).sum(-1)


def _reciprocal_deviation(rows):
    return max(1, (rows.detach().double().var(-1, correction=0) + 1e-5).rsqrt().max().item())


NORM = ("norm_forward", "norm_backward")
SUM = ("residual_bias_forward", "residual_bias_backward")
SUM_NORM = ("residual_norm_forward", "residual_norm_backward")
GELU = ("bias_gelu_forward", "bias_gelu_backward")
DET = ("det_forward", "det_backward")

_TERMS, _COLUMNS = (like_input, like_input), (for_each_column,)
_norm = partial(Op, kernels=NORM, gradient_size=lambda inputs, _: _reciprocal_deviation(inputs[0]))
_sum_norm = partial(
    Op,
    data=_TERMS,
    parameters=_COLUMNS * 3,
    gradient_size=lambda _, found: _reciprocal_deviation(found[1]),
    normalizes_second_output=True,
)
_det = partial(
    Op,
    kernels=DET,
    data=(square_matrices,),
    shapes=((1,), (19, 2), (3, 5), (2, 3, 9)),
    float32_under_autocast=True,
)

OPS = [
    _norm(
        "layer_norm", lambda f, x, w, b: f.layer_norm(x, x.shape[-1], w, b), parameters=_COLUMNS * 2
    ),
    _norm("layer_norm_bare", lambda f, x: f.layer_norm(x, x.shape[-1])),
    _norm(
        "rms_norm",
        lambda f, x, w: f.rms_norm(x, x.shape[-1], w, 1e-3, weight_offset=1),
        parameters=_COLUMNS,
    ),
    _norm(
        "rms_norm_picked",
        _picked,
        parameters=_COLUMNS,
        constants=(mask, targets, lambda shape: torch.arange(shape[-1])),
        dims=4,
        shapes=((1, 1, 1, 2), (2, 3, 5, 33)),
    ),
    Op("residual_bias", lambda f, x, r, b: f.residual_bias(x, r, b), SUM, _TERMS, _COLUMNS),
    Op("residual_scaled", lambda f, x, r: f.residual_bias(x, r, alpha=-0.3), SUM, _TERMS),
    _sum_norm("residual_norm", lambda f, *tensors: f.residual_norm(*tensors), SUM_NORM),
    _sum_norm(
        "residual_rms_dropout",
        lambda f, *terms, **keep: f.residual_norm(*terms, alpha=0.7, p=0.25, kind="rms", **keep),
        (*SUM_NORM, "dropout_mask"),
        p=0.25,
    ),
    Op("bias_gelu", lambda f, x, b: f.bias_gelu(x, b), GELU, parameters=_COLUMNS),
    Op("gelu_tanh", lambda f, x: f.bias_gelu(x, None, "tanh"), GELU),
    Op("dropout", _dropout, ("dropout_mask", "dropout_apply"), p=0.25),
    _det("det", lambda f, x: f.det(x)),
    _det("slogdet", lambda f, x: f.slogdet(x).logabsdet),
]
BY_NAME = {op.name: op for op in OPS}


every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def ops_where(condition):
    return pytest.mark.parametrize("op", list(filter(condition, OPS)), ids=lambda op: op.name)


deterministic_ops = ops_where(lambda op: not op.p)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def leaves(inputs):
    return [tensor for tensor in inputs if tensor.requires_grad]


def _array(tensor):
    return tensor.detach().double().cpu().numpy()


def _keep_mask(op, like):
    # Dropout on its own lays its mask out in memory order.
    ones = torch.ones_like(like) if op.name == "dropout" else like.new_ones(like.shape)
    torch.manual_seed(SEED)
    with native.forced_backend("reference"):
        return _array(ops.dropout(ones.detach(), op.p)) != 0


def oracle(op, inputs, grads, rounded_sum=None):
    """Outputs and then gradients, from the NumPy engine in float64."""
    sources = [autograd.Tensor(_array(tensor)) for tensor in leaves(inputs)]
    arguments = [*sources, *(tensor.cpu().numpy() for tensor in inputs[len(sources) :])]
    keep = {"keep": _keep_mask(op, inputs[0])} if op.p else {}
    if rounded_sum is not None:
        # The norm is defined on the sum as stored, so the residual takes that rounding along.
        branch, residual, *rest = arguments
        exact, nudged = (
            op.call(definitions, branch, residual + step, *rest, **keep)[1].numpy()
            for step in (0, 1)
        )
        arguments[1] = residual + (_array(rounded_sum) - exact) / (nudged - exact)
    outputs = as_tuple(op.call(definitions, *arguments, **keep))
    for output, grad in zip(outputs, grads, strict=True):
        output.backward(_array(grad))
    values = [output.numpy() for output in outputs]
    if rounded_sum is not None:
        values[1] = exact
    return [torch.from_numpy(np.array(a)) for a in values + [x.grad.numpy() for x in sources]]


def assert_rounded(found, expected, compute=None, scale=None):
    """One rounding to `found`'s dtype, after a few in the compute dtype at the size of `scale`."""
    own = torch.finfo(found.dtype)
    wide = torch.finfo(compute or torch.promote_types(found.dtype, torch.float32))
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu().expand(found.shape)
    if scale is None:
        scale = expected.abs().max().item() if expected.numel() else 0
    atol = 32 * wide.eps * scale + own.smallest_normal * own.eps
    torch.testing.assert_close(found.detach().double().cpu(), expected, rtol=own.eps / 2, atol=atol)


def run(op, inputs, grads=None):
    """Outputs and then gradients, and the incoming gradients that were used."""
    outputs = as_tuple(op(*inputs))
    if grads is None:
        grads = [torch.randn(out.shape).to(out.device, out.dtype) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves(inputs), grads)], grads


def check(op, backend, inputs, grads=None):
    """Checks values, dtypes, the path that ran, and that no operand was overwritten."""
    operands = [*inputs, *(grads or ())]
    copies = [tensor.detach().clone() for tensor in operands]
    with backend.runs(*op.kernels):
        found, grads = run(op, inputs, grads)
    assert all(map(torch.equal, operands, copies))
    dtype = op.output_dtype(*(tensor.dtype for tensor in inputs[: len(op.data)]))
    assert [t.dtype for t in found] == [dtype] * len(grads) + [t.dtype for t in leaves(inputs)]

    expected = oracle(op, inputs, grads, found[1] if op.normalizes_second_output else None)
    compute = torch.promote_types(dtype, torch.float32)
    rows = inputs[0].numel() // inputs[0].shape[-1]
    size = op.gradient_size(inputs, found)
    for index, (value, truth) in enumerate(zip(found, expected, strict=True)):
        # Errors scale with the terms, even where they cancel.
        terms = rows**0.5 if index >= len(grads) + len(op.data) else 1
        terms *= size if index >= len(grads) else 1
        assert_rounded(value, truth, compute, max(truth.abs().max().item(), terms))
