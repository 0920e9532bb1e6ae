"""The formula of attention in float64, and a check of ops.attention against it."""

import functools
from unittest import mock

import pytest
import torch

from fusezoo import ops
from fusezoo.ops._core import native
from fusezoo.ops.attention.paths import LEFT_TO_TORCH
from tests.backends import Backend
from tests.entries.attention import KERNELS
from tests.entries.entry import SEED
from tests.harness import assert_rounded


def _on(names):
    """Runs a test with `cpu` in force, and with the kernel for every shape on any processor."""

    def decorate(test):
        @functools.wraps(test)
        def run(cpu, **others):
            with cpu.in_force(), mock.patch.dict(LEFT_TO_TORCH, clear=True):
                test(cpu, **others)

        return pytest.mark.parametrize("cpu", list(map(Backend, names)), ids=names)(run)

    return decorate


on_each_backend, on_each_kernel = _on(native.cpu_backends()), _on(native.cpu_backends()[1:])


def operands(batch, heads, queries, keys, width, value_width=None, *, dtype=None, key_heads=None):
    shapes = [
        (batch, heads, queries, width),
        (batch, key_heads or heads, keys, width),
        (batch, key_heads or heads, keys, value_width or width),
    ]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def formula(
    query, key, value, mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (mask.double().log() if mask.dtype == torch.bool else mask)
    if is_causal:
        scores = scores + torch.ones(scores.shape[-2:]).tril().log()
    weights = (scores - scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-100)
    return weights * ops.dropout(torch.ones(weights.shape).double(), dropout_p) @ value


def results(function, inputs, grad, **options):
    """The output and then the gradients, from one seed."""
    leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    with torch.random.fork_rng():
        torch.manual_seed(SEED)
        output = function(*inputs, **options)
    return [output, *torch.autograd.grad(output, leaves, grad)]


def widened(tensor):
    if tensor is None or tensor.dtype == torch.bool:
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def check(backend, *inputs, **options):
    """Every result is rounded once, and comes from the kernels."""
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(SEED)
        inferred = ops.attention(*inputs, **options)
    grad = torch.randn_like(inferred)
    with backend.runs(*KERNELS):
        found = results(ops.attention, inputs, grad, **options)
    assert torch.equal(found[0], inferred)
    expected = results(formula, list(map(widened, inputs)), grad.double(), **options)
    for value, truth in zip(found, expected, strict=True):
        assert (value.dtype, value.shape) == (inputs[0].dtype, truth.shape)
        assert_rounded(value, truth.detach(), scale=max(truth.abs().max().item(), 1))
