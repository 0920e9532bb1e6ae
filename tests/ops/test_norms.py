"""Inputs on which norms commonly go wrong, with their exact answers."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from fusezoo import ops
from tests.harness import assert_rounded

RAMP = [value / math.sqrt(1.25 + 1e-5) for value in (-1.5, -0.5, 0.5, 1.5)]
# One width for each way that a GPU shares out a row.
repeats = pytest.mark.parametrize("repeat", [1, 64, 300, 4200])


def alone(x, weight=None, bias=None):
    return ops.layer_norm(x, x.shape[-1], weight, bias)


def after_a_sum(x, weight=None, bias=None):
    return ops.residual_norm(x, torch.zeros_like(x), None, weight, bias)[0]


layer_norms = pytest.mark.parametrize("norm", [alone, after_a_sum])


def leaf(values, dtype, backend):
    return torch.as_tensor(values, dtype=dtype).to(backend.device).requires_grad_()


@layer_norms
@repeats
@pytest.mark.parametrize(
    ("dtype", "row", "expected"),
    [
        (float32, [2e19, -2e19], [1, -1]),
        (float32, [3e38, -3e38], [1, -1]),
        (bfloat16, [3e38, -3e38], [1, -1]),
        (float64, [1.7e308, -1.7e308], [1, -1]),
        (float32, [3e38, -3e38, -3e38], [2**0.5, -(0.5**0.5), -(0.5**0.5)]),
        (float32, [1e7, 1e7 + 1, 1e7 + 2, 1e7 + 3], RAMP),
        (float64, [2.0**52 + step for step in range(4)], RAMP),
        (float32, [1e20] * 4, [0] * 4),
        (float32, [3e38] * 3, [0] * 3),
        (float64, [1e300] * 3, [0] * 3),
        (float16, [30000] * 4, [0] * 4),
        (bfloat16, [1e6] * 4, [0] * 4),
    ],
)
def test_extreme_rows(norm, dtype, row, expected, repeat, backend):
    x = leaf([row * repeat, [0] * len(row) * repeat], dtype, backend)
    assert_rounded(norm(x), [expected * repeat, [0] * len(row) * repeat])


@layer_norms
@repeats
@pytest.mark.parametrize("value", [1e6, 1e20, 3e38])
def test_gradients_of_a_constant_row(norm, value, repeat, backend):
    width = 3 * repeat
    x, weight = leaf([value] * width, float32, backend), leaf([1] * width, float32, backend)
    dy = torch.zeros(width, dtype=float64).index_fill(0, torch.tensor(0), 1)
    norm(x, weight).backward(dy.to(x))
    assert not weight.grad.any()
    assert_rounded(x.grad, (dy - 1 / width) / math.sqrt(1e-5))


@layer_norms
@repeats
def test_huge_incoming_gradient(norm, repeat, kernel_backend):
    x = leaf([0, 100, 200, 300] * repeat, float32, kernel_backend)
    norm(x).backward(torch.tensor([3e38, -3e38, -3e38, 3e38] * repeat).to(x))
    size = 3e38 / math.sqrt(12500)
    assert_rounded(x.grad, [size, -size, -size, size] * repeat)


@layer_norms
def test_bfloat16_gradient_far_from_zero(norm, backend):
    x = leaf([256, 258, 260, 262], bfloat16, backend)
    norm(x)[0].backward()
    assert_rounded(x.grad, [share / math.sqrt(5) for share in (0.3, -0.4, -0.1, 0.2)])


@layer_norms
@pytest.mark.parametrize(
    ("dtype", "rows", "dy"), [(bfloat16, 4096, 1), (float16, 4096, 1), (float32, 10**6, 0.1)]
)
def test_bias_gradient_over_many_rows(norm, dtype, rows, dy, backend):
    x = torch.tensor([1, -1], dtype=dtype, device=backend.device).repeat(rows, 1)
    bias = leaf([0, 0], float32, backend)
    norm(x, None, bias).backward(torch.full_like(x, dy))
    assert_rounded(bias.grad, rows * dy)


def test_bias_gradient_whose_partial_sums_overflow(kernel_backend):
    x = torch.randn(7, 2, device=kernel_backend.device)
    bias = leaf([0, 0], float32, kernel_backend)
    dy = torch.tensor([1, 1, 1, 1, -1, -1, -1]).to(x)[:, None].expand(7, 2) * 3e38
    alone(x, None, bias).backward(dy)
    assert_rounded(bias.grad, 3e38)


@layer_norms
def test_zero_weight(norm, backend):
    x, weight = leaf([0, 1, 2, 3], float32, backend), leaf([0] * 4, float32, backend)
    norm(x, weight).sum().backward()
    assert not x.grad.any()
    assert_rounded(weight.grad, RAMP)


@layer_norms
def test_second_and_third_derivatives(norm):
    def first(x0):
        return norm(torch.cat([x0[None], torch.tensor([2, 4], dtype=float64)]))[0]

    x0 = torch.tensor(1, dtype=float64, requires_grad=True)
    forward, reverse, found = first, first(x0), []
    for _ in range(3):
        forward = torch.func.jacfwd(forward)
        (reverse,) = torch.autograd.grad(reverse, x0, create_graph=True)
        found += [forward(x0).item(), reverse.item()]

    def exact(x0):
        mean = (x0 + 6) / 3
        return (x0 - mean) / mpmath.sqrt((x0**2 + 20) / 3 - mean**2 + 1e-5)

    mpmath = pytest.importorskip("mpmath")
    expected = [float(mpmath.diff(exact, 1, order)) for order in (1, 1, 2, 2, 3, 3)]
    assert found == pytest.approx(expected, rel=1e-12)


@repeats
@pytest.mark.parametrize(("dtype", "size"), [(float32, 3e38), (float32, 1e-30), (float64, 1e-300)])
def test_rms_norm_at_the_ends_of_the_range(dtype, size, repeat, backend):
    x = leaf([size, -size] * repeat, dtype, backend)
    assert_rounded(ops.rms_norm(x, 2 * repeat, eps=0), [1, -1] * repeat)


@pytest.mark.parametrize(
    ("dtype", "eps"), [(bfloat16, 2**-23), (float32, 2**-23), (float64, 2**-52)]
)
def test_rms_norm_default_eps(dtype, eps, backend):
    x = leaf([2**-12] * 4, dtype, backend)
    assert_rounded(ops.rms_norm(x, 4), 2**-12 / math.sqrt(2**-24 + eps))


def test_weight_offset_is_added_before_any_rounding(backend):
    x, weight = leaf([1, -1], float32, backend), leaf([2**-10] * 2, bfloat16, backend)
    assert ops.rms_norm(x, 2, weight, 0, weight_offset=1).tolist() == [1 + 2**-10, -1 - 2**-10]


@pytest.mark.parametrize("norm", [ops.layer_norm, ops.rms_norm])
def test_several_normalized_dimensions(norm, backend):
    x, weight = (
        leaf(torch.randn(2, 3, 4), float64, backend),
        leaf(torch.randn(3, 4), float64, backend),
    )
    y, flat = norm(x, (3, 4), weight), norm(x.view(2, 12), 12, weight.view(12))
    torch.testing.assert_close(y.view(2, 12), flat)
    found, expected = (torch.autograd.grad(t.exp().sum(), (x, weight)) for t in (y, flat))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("used", [0, 1])
def test_residual_norm_with_one_output_unused(used, backend):
    inputs = [leaf(torch.randn(shape), float64, backend) for shape in [(3, 5), (3, 5), 5]]
    torch.manual_seed(1)
    outputs = ops.residual_norm(*inputs, alpha=2, p=0.5)
    loss = outputs[used].exp().sum()
    expected = torch.autograd.grad(loss + 0 * outputs[1 - used].sum(), inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


def test_residual_norm_learns_a_tensor_alpha():
    inputs = [torch.randn(s, dtype=float64, requires_grad=True) for s in [(2, 3), (2, 3), ()]]
    assert torch.autograd.gradcheck(lambda x, r, a: ops.residual_norm(x, r, alpha=a), inputs)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    parts = [torch.randn(3, 8), torch.randn(5, 8)]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    found = ops.bias_gelu(ops.layer_norm(nested, 8)) + nested
    for value, part in zip(found.unbind(), parts, strict=True):
        assert torch.equal(value, ops.bias_gelu(ops.layer_norm(part, 8)) + part)


def test_second_derivatives_of_a_row_that_overflows():
    def curvature(x):
        (slope,) = torch.autograd.grad(ops.layer_norm(x, 3, eps=0)[0], x, create_graph=True)
        return torch.autograd.grad(slope[0], x)[0]

    x = torch.tensor([1, 2, 4], dtype=float64, requires_grad=True)
    assert_rounded(curvature(x.float() * 2.0**-60), curvature(x) * 2.0**120)
