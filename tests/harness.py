"""Every differentiable row op in one form, with its definition in the NumPy engine beside it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fusezoo import autograd, ops
from fusezoo.ops._core import native
from tests.autograd import definitions

SEED = 7


@dataclass(frozen=True)
class Op:
    name: str
    call: Callable  # (ops or definitions, *tensors, **dropout's keep mask) -> output(s)
    matrices: int
    vectors: int
    kernels: tuple
    p: float = 0.0

    def __call__(self, *tensors):
        if self.p and not torch.compiler.is_compiling():
            torch.manual_seed(SEED)
        outputs = self.call(ops, *tensors)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def inputs(self, shape, dtype, device="cpu", vector_dtype=None):
        matrices = [torch.randn(shape, dtype=torch.float64).to(dtype) for _ in range(self.matrices)]
        vectors = [torch.randn(shape[-1]).to(vector_dtype or dtype) for _ in range(self.vectors)]
        return [tensor.to(device).requires_grad_() for tensor in matrices + vectors]


def _dropout(library, x, keep=None):
    return ops.dropout(x, 0.25) if keep is None else x * (keep / 0.75)


NORM = ("norm_forward", "norm_backward")
SUM = ("residual_bias_forward", "residual_bias_backward")
SUM_NORM = ("residual_norm_forward", "residual_norm_backward")
GELU = ("bias_gelu_forward", "bias_gelu_backward")

OPS = [
    Op("layer_norm", lambda f, x, w, b: f.layer_norm(x, x.shape[-1], w, b), 1, 2, NORM),
    Op("layer_norm_bare", lambda f, x: f.layer_norm(x, x.shape[-1]), 1, 0, NORM),
    Op(
        "rms_norm", lambda f, x, w: f.rms_norm(x, x.shape[-1], w, 1e-3, weight_offset=1), 1, 1, NORM
    ),
    Op("residual_bias", lambda f, x, r, b: f.residual_bias(x, r, b), 2, 1, SUM),
    Op("residual_scaled", lambda f, x, r: f.residual_bias(x, r, alpha=-0.3), 2, 0, SUM),
    Op("residual_norm", lambda f, *tensors: f.residual_norm(*tensors), 2, 3, SUM_NORM),
    Op(
        "residual_rms_dropout",
        lambda f, *tensors, **keep: f.residual_norm(
            *tensors, alpha=0.7, p=0.25, kind="rms", **keep
        ),
        2,
        3,
        (*SUM_NORM, "dropout_mask"),
        p=0.25,
    ),
    Op("bias_gelu", lambda f, x, b: f.bias_gelu(x, b), 1, 1, GELU),
    Op("gelu_tanh", lambda f, x: f.bias_gelu(x, None, "tanh"), 1, 0, GELU),
    Op("dropout", _dropout, 1, 0, ("dropout_mask", "dropout_apply"), p=0.25),
]
BY_NAME = {op.name: op for op in OPS}


def op_name(op):
    return op.name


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
    leaves = [autograd.Tensor(_array(tensor)) for tensor in inputs]
    keep = {"keep": _keep_mask(op, inputs[0])} if op.p else {}
    arguments = list(leaves)
    if rounded_sum is not None:
        # The norm is defined on the sum as stored, so the residual takes that rounding along.
        exact, nudged = (
            op.call(definitions, leaves[0], leaves[1] + step, *leaves[2:], **keep)[1].numpy()
            for step in (0, 1)
        )
        arguments[1] = leaves[1] + (_array(rounded_sum) - exact) / (nudged - exact)
    outputs = op.call(definitions, *arguments, **keep)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for output, grad in zip(outputs, grads, strict=True):
        output.backward(_array(grad))
    values = [output.numpy() for output in outputs]
    if rounded_sum is not None:
        values[1] = exact
    return [torch.from_numpy(np.array(a)) for a in values + [x.grad.numpy() for x in leaves]]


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
    outputs = op(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if grads is None:
        grads = [torch.randn(out.shape).to(out.device, out.dtype) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grads)], grads


def check(op, backend, inputs, grads=None):
    """Checks values, dtypes, the path that ran, and that no operand was overwritten."""
    operands = [*inputs, *(grads or ())]
    copies = [tensor.detach().clone() for tensor in operands]
    with backend.runs(*op.kernels):
        found, grads = run(op, inputs, grads)
    assert all(map(torch.equal, operands, copies))
    dtype = torch.promote_types(inputs[0].dtype, inputs[op.matrices - 1].dtype)
    assert [t.dtype for t in found] == [dtype] * len(grads) + [t.dtype for t in inputs]

    expected = oracle(op, inputs, grads, found[1] if len(grads) == 2 else None)
    compute = torch.promote_types(dtype, torch.float32)
    rows = inputs[0].numel() // inputs[0].shape[-1]
    # Errors scale with the terms, even where they cancel: 1 / deviation for a norm's gradient.
    size = _gradient_size(op, inputs, found)
    for index, (value, truth) in enumerate(zip(found, expected, strict=True)):
        terms = rows**0.5 if index >= len(grads) + op.matrices else 1
        terms *= size if index >= len(grads) else 1
        assert_rounded(value, truth, compute, max(truth.abs().max().item(), terms))


def _gradient_size(op, inputs, found):
    if "norm" not in op.kernels[0]:
        return 1
    normalized = (found[1] if op.matrices == 2 else inputs[0]).detach().double()
    return max(1, (normalized.var(-1, correction=0) + 1e-5).rsqrt().max().item())
