"""Single rounding, a learned alpha, and the `output` buffer."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from fusezoo.ops import residual_bias, residual_norm
from tests.entries.rows import SUM
from tests.harness import assert_rounded


@pytest.mark.parametrize(
    ("dtype", "x", "residual", "bias", "alpha", "expected"),
    [
        (bfloat16, 256, 1, 1, 1, 258),
        (float16, -60000, 40000, 0, 2, 20000),
        (bfloat16, 0, 3, 0, 1.003, 3.015625),
        (bfloat16, 1, 2, 3, None, 6),
        (bfloat16, 2.0**127, 2.0**127, -(2.0**127), 1, 2.0**127),
        (float32, 2.0**127, 2.0**127, -(2.0**127), 1, 2.0**127),
        (float64, -(2.0**1023), 2.0**1023, -(2.0**1023), 3, 2.0**1023),
        (float32, 1, torch.inf, 0, 1, torch.inf),
    ],
)
def test_exact_sums(dtype, x, residual, bias, alpha, expected, backend):
    terms = [torch.full((19,), v, dtype=dtype, device=backend.device) for v in (x, residual, bias)]
    assert residual_bias(*terms, alpha=alpha).tolist() == [expected] * 19
    assert residual_norm(*terms, alpha=alpha)[1].tolist() == [expected] * 19


def test_float32_is_rounded_once(backend):
    terms = [torch.tensor([value], device=backend.device) for value in (2.0**24, 1.0, 1.0)]
    assert residual_bias(*terms).item() == 2**24 + 2


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_every_16_bit_value_and_every_tie(dtype, backend):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(backend.device)
    for alpha in (0.5, 1 + torch.finfo(dtype).eps / 2, 1.5):
        found = residual_bias(torch.zeros_like(values), values, alpha=alpha)
        expected = (values.double() * alpha).to(dtype)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_bias_gradient_beyond_float16(backend):
    x = torch.zeros(70000, 2, dtype=float16, device=backend.device)
    bias = torch.zeros(2, device=backend.device, requires_grad=True)
    residual_bias(x, x, bias).sum().backward()
    assert bias.grad.tolist() == [70000, 70000]


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [bfloat16, float32, float64], ids=str)
def test_tensor_alpha_gets_its_gradient(shape, dtype, backend):
    x, residual, dy = torch.randn(3, 70, 24).to(backend.device, dtype)
    alpha = torch.full(shape, 0.75, requires_grad=True)
    with backend.runs(*SUM):
        y = residual_bias(x, residual.requires_grad_(), alpha=alpha)
        y.backward(dy)
    assert_rounded(y, x.double() + 0.75 * residual.detach().double())
    assert_rounded(residual.grad, 0.75 * dy.double())
    assert_rounded(alpha.grad, (dy.double() * residual.detach().double()).sum(), scale=40)


def test_higher_derivatives_of_alpha():
    inputs = [torch.randn(s, dtype=float64, requires_grad=True) for s in [(2, 3), (2, 3), (3,), ()]]
    assert torch.autograd.gradgradcheck(lambda x, r, b, a: residual_bias(x, r, b, None, a), inputs)


def test_equal_gradients_are_one_tensor(kernel_backend):
    x, residual = (torch.randn(3, 4, device=kernel_backend.device).requires_grad_() for _ in "xr")
    for y in (residual_bias(x, residual), residual_norm(x, residual)[0]):
        first, second = torch.autograd.grad(y, (x, residual), torch.randn_like(y))
        assert first.data_ptr() == second.data_ptr()


def test_scalars(backend):
    x = torch.tensor(2.0, device=backend.device, requires_grad=True)
    residual_bias(x, x, alpha=3).backward()
    assert x.grad.item() == 4


@pytest.mark.parametrize("target", ["input", "residual", "fresh", "strided", "shifted", "bias"])
def test_output_without_autograd(target, backend):
    memory = torch.randint(-9, 9, (4, 3, 40), device=backend.device).float()
    x, residual, bias = memory[0], memory[1], memory[3, 0]
    expected = x + 2 * residual + bias
    output = {
        "input": x,
        "residual": residual,
        "fresh": torch.empty_like(x),
        "strided": x.new_empty(40, 3).t(),
        "shifted": memory.flatten()[5:125].view(3, 40),
        "bias": memory[3],
    }[target]
    version = output._version
    with backend.runs("residual_bias_forward"):
        assert residual_bias(x, residual, bias, output, 2) is output
    assert torch.equal(output, expected)
    assert output._version > version


@pytest.mark.parametrize("target", [0, 1, 2])
def test_output_under_autograd(target, backend):
    leaves = [
        torch.randn(s, device=backend.device).requires_grad_() for s in [(3, 4), (3, 4), 4, ()]
    ]
    a, b, bias, alpha = leaves
    dy = torch.randn_like(a)
    expected = torch.autograd.grad(a.sin() + alpha * b.sin() + bias, leaves, dy)
    reused = torch.empty_like(a)
    for _ in range(2):
        terms = [a.sin(), b.sin(), reused]
        y = residual_bias(terms[0], terms[1], bias, terms[target], alpha)
        assert y is terms[target]
        torch.testing.assert_close(torch.autograd.grad(y, leaves, dy), expected)


def test_overwriting_a_saved_tensor_is_noticed(backend):
    x = torch.randn(3, 4, device=backend.device, requires_grad=True)
    saved = x.exp()
    with torch.no_grad():
        residual_bias(saved, saved, output=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_a_leaf_is_refused_as_output_and_left_whole(backend):
    x = torch.ones(3, 4, device=backend.device, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        residual_bias(x, x, output=x)
    assert (x == 1).all()


def test_opcheck_of_the_remaining_forms():
    x, alpha = torch.randn(3, 4), torch.tensor(2, dtype=float64)
    kernels = torch.ops.fusezoo
    torch.library.opcheck(kernels.residual_bias_into.default, (x.clone(), x, x, None, 1.0, alpha))
    torch.library.opcheck(kernels.residual_bias_backward.default, (x, x, None, 1.0, alpha, True))
