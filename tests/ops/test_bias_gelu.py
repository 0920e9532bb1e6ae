"""GELU's relative accuracy over the whole range, against 50-digit arithmetic."""

from functools import cache

import pytest
import torch

from fusezoo.ops import bias_gelu
from tests.backends import FLOAT_DTYPES

mpmath = pytest.importorskip("mpmath")

forms = pytest.mark.parametrize("form", ["none", "tanh"])


@cache
def truth(form, dtype):
    """Points, values, slopes, and the size of the two terms that make up each slope."""
    tiny = torch.logspace(-30, 0, 40, dtype=torch.float64)
    x = torch.cat([torch.linspace(-40, 12, 1300, dtype=torch.float64), tiny, -tiny]).to(dtype)
    rows = []
    with mpmath.workdps(50):
        for point in map(mpmath.mpf, x.tolist()):
            if form == "none":
                gate, rate = mpmath.ncdf(point), mpmath.npdf(point)
            else:
                linear, cubic = mpmath.sqrt(8 / mpmath.pi), mpmath.mpf("0.044715")
                decay = mpmath.exp(-linear * (point + cubic * point**3))
                gate = 1 / (1 + decay)
                rate = gate**2 * decay * linear * (1 + 3 * cubic * point**2)
            rows.append([point * gate, gate + point * rate, gate + abs(point) * rate])
    return x, *torch.tensor([[float(v) for v in row] for row in rows], dtype=torch.float64).T


@forms
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_kernels_are_accurate_down_to_underflow(form, dtype, kernel_backend):
    x, value, slope, slope_terms = truth(form, dtype)
    x = x.to(kernel_backend.device, copy=True).requires_grad_()
    y = bias_gelu(x, None, form)
    y.backward(torch.ones_like(y))
    info = torch.finfo(dtype)
    relative = info.eps * (0.51 if dtype.itemsize == 2 else 4)
    floor = info.smallest_normal * info.eps
    assert ((y.cpu().double() - value).abs() <= relative * value.abs() + floor).all()
    assert ((x.grad.cpu().double() - slope).abs() <= relative * slope_terms + floor).all()


@forms
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_ends_of_the_range(form, dtype, backend):
    largest = torch.finfo(dtype).max
    points = [-torch.inf, -largest, 0, largest, torch.inf]
    x = torch.tensor(points, dtype=dtype, device=backend.device, requires_grad=True)
    y = bias_gelu(x, None, form)
    y.backward(torch.ones_like(y))
    assert y.tolist() == [0, 0, 0, largest, torch.inf]
    assert x.grad.tolist() == pytest.approx([0, 0, 0.5, 1, 1], rel=1e-7, abs=0)


def test_channels_last_is_kept(backend):
    x = torch.randn(2, 3, 4, 5, device=backend.device)
    y = bias_gelu(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y, bias_gelu(x))
