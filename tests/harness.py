"""Every differentiable op in one form, with its definition in the NumPy engine beside it.

An entry in tests/entries is all that an op needs for the tests of tests/ops/test_every_op*.py.
"""

import numpy as np
import pytest
import torch

from fusezoo import autograd, ops
from fusezoo.ops._core import native
from tests.autograd import definitions
from tests.entries import attention, gates, losses, rows
from tests.entries.entry import SEED, as_tuple

OPS = [*rows.OPS, *losses.OPS, *gates.OPS, *attention.OPS]
BY_NAME = {op.name: op for op in OPS}


every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def ops_where(condition):
    return pytest.mark.parametrize("op", list(filter(condition, OPS)), ids=lambda op: op.name)


deterministic_ops = ops_where(lambda op: not op.p)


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
    keep = {"keep": _keep_mask(op, op.dropped(inputs))} if op.p else {}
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
