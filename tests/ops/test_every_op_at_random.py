"""Seeded random shapes, scales and offsets for every op."""

import pytest
import torch

from fusezoo import ops
from tests.backends import FLOAT_DTYPES
from tests.harness import (
    OPS,
    assert_rounded,
    check,
)

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies

seeds = st.integers(0, 2**31)


@given(
    op=st.sampled_from(OPS),
    dtypes=st.tuples(st.sampled_from(FLOAT_DTYPES), st.sampled_from(FLOAT_DTYPES)),
    batch=st.lists(st.integers(1, 9), max_size=2),
    width=st.integers(1, 700),
    seed=seeds,
)
def test_any_shape_and_dtype(backend, op, dtypes, batch, width, seed):
    hypothesis.assume(op.runs_on(backend.name))
    torch.manual_seed(seed)
    check(op, backend, op.inputs((*batch, width), dtypes[0], backend.device, dtypes[1]))


@given(
    norm=st.sampled_from([ops.layer_norm, ops.rms_norm]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    reach=st.floats(-1, 1),
    width=st.integers(3, 100),
    seed=seeds,
)
def test_norms_ignore_scale_over_the_whole_range(backend, norm, dtype, reach, width, seed):
    torch.manual_seed(seed)
    scale = 2.0 ** int(reach * (1000 if dtype is torch.float64 else 110))
    x = (torch.randn(3, width) + torch.arange(width) % 2 * 4).to(dtype).double().requires_grad_()
    dy = torch.randn(3, width).to(dtype)
    centred = x - x.mean(-1, keepdim=True) if norm is ops.layer_norm else x
    expected = centred / centred.square().mean(-1, keepdim=True).sqrt()
    (expected_dx,) = torch.autograd.grad(expected, x, dy.double())

    scaled = (x.detach() * scale).to(backend.device, dtype).requires_grad_()
    y = norm(scaled, width, eps=0.0)
    assert_rounded(y, expected.detach())
    assert_rounded(torch.autograd.grad(y, scaled, dy.to(y.device))[0], expected_dx / scale)


@given(offset=st.integers(-(2**24) + 64, 2**24 - 64), width=st.integers(2, 3000), seed=seeds)
def test_layer_norm_ignores_an_offset(backend, offset, width, seed):
    torch.manual_seed(seed)
    small = torch.randint(0, 4, (2, width)).double()
    small[1, 1:] = 0  # nearly constant
    centred = small - small.mean(-1, keepdim=True)
    expected = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    assert_rounded(ops.layer_norm((small + offset).float().to(backend.device), width), expected)
