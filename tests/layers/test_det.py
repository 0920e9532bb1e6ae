"""The determinant layers and heads."""

import math

import pytest
import torch
from torch.func import hessian, vmap
from torch.testing import assert_close

from fusezoo.layers.det import Det, DetHead, SlogDet, SlogDetHead
from tests.ops.exact_det import leibniz_det, value_and_gradient

both_heads = pytest.mark.parametrize("kind", [DetHead, SlogDetHead])


def value_of(head, *inputs):
    result = head(*inputs)
    return result if isinstance(head, DetHead) else result.sign * result.logabsdet.exp()


def oracle(head, features, envelope=1):
    """Spelled out term by term, so that it also pins which weights make which matrix."""
    weights, biases = (part.chunk(head.k) for part in head.projection.parameters())
    matrices = torch.stack([features @ w.T + b for w, b in zip(weights, biases, strict=True)], -3)
    return leibniz_det(matrices * envelope).sum(-1)


def test_layers_wrap_the_ops():
    singular = torch.tensor([[1.0, 2], [2, 4]])
    assert value_and_gradient(Det(), singular)[1].tolist() == [[4, -2], [-2, 1]]
    assert value_and_gradient(Det("zero"), singular)[1].tolist() == [[0, 0], [0, 0]]
    assert_close(
        tuple(SlogDet()(torch.tensor([[-math.e]]))), (torch.tensor(-1.0), torch.tensor(1.0))
    )
    assert repr(Det("zero")) == "Det(singular_grad='zero')"


@both_heads
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_heads_sum_their_determinants(backend, dtype, k, kind):
    options = {"device": backend.device, "dtype": dtype}
    head = kind(5, 3, k, **options)
    features = torch.randn(2, 4, 3, 5, **options, requires_grad=True)
    envelope = torch.rand(k, 1, 3, **options, requires_grad=True)
    leaves, weight = (features, envelope, *head.parameters()), torch.randn(2, 4, **options)
    with backend.runs(*(() if dtype.is_complex else ("det_forward", "det_backward"))):
        result = value_of(head, features, envelope)
        grads = torch.autograd.grad(result, leaves, weight)
    expected = oracle(head, features, envelope)
    assert_close((result, grads), (expected, torch.autograd.grad(expected, leaves, weight)))


@both_heads
def test_swapping_two_rows_flips_the_sign(kind):
    head, features = kind(6, 4, 2).double(), torch.randn(4, 6).double()
    assert_close(value_of(head, features[[2, 1, 0, 3]]), -value_of(head, features))


@pytest.mark.parametrize("zero_columns", [1, 2, 3])
def test_singular_term_adds_its_true_derivatives(backend, zero_columns):
    head = SlogDetHead(4, 3, 2, device=backend.device, dtype=torch.float64)
    for parameter in head.parameters():
        parameter.data[:zero_columns] = 0
    features = torch.randn(2, 3, 4, device=backend.device, dtype=torch.float64)
    functions = (lambda x: head(x).logabsdet, lambda x: oracle(head, x).abs().log())
    assert_close(
        *(torch.autograd.grad(f(features).sum(), head.projection.weight) for f in functions)
    )
    assert_close(*(vmap(hessian(f))(features) for f in functions))


def test_zero_sum_behaves_as_a_singular_matrix():
    head, features = SlogDetHead(4, 3, 2, bias=False), torch.randn(2, 3, 4)
    features[0] = 0
    assert [part[0].item() for part in head(features)] == [0, -math.inf]
    grad = value_and_gradient(lambda x: head(x).logabsdet[1], features)[1]
    assert not grad[0].any()
    assert grad[1].isfinite().all()


@pytest.mark.parametrize("exponent", [-100, 100])
def test_sum_may_lie_far_outside_the_float_range(backend, exponent):
    head = SlogDetHead(12, 8, 3, bias=False, device=backend.device)
    features = torch.randn(2, 8, 12, device=backend.device)
    log, grad = value_and_gradient(lambda x: head(x).logabsdet, features)
    result = value_and_gradient(lambda x: head(x * 2.0**exponent).logabsdet, features)
    assert_close(result[0], log + 8 * exponent * math.log(2))
    assert_close(result[1], grad, rtol=0, atol=1e-4 * grad.abs().max().item())


@both_heads
def test_16_bits_and_autocast(kind):
    head, features = kind(5, 3, 2), torch.randn(4, 3, 5)
    with torch.autocast("cpu"):
        wide = head(features)
    narrow = head.bfloat16()(features.bfloat16())
    if kind is SlogDetHead:
        wide, narrow = wide.logabsdet, narrow.logabsdet
    assert wide.dtype == torch.float32
    assert_close(narrow, wide.bfloat16(), rtol=0, atol=0)


@both_heads
def test_heads_compile_to_one_graph(kind):
    torch.compiler.reset()
    head, features = kind(5, 3, 2), torch.randn(4, 3, 5)
    compiled = torch.compile(lambda x: value_of(head, x), backend="aot_eager", fullgraph=True)
    assert_close(
        value_and_gradient(compiled, features),
        value_and_gradient(lambda x: oracle(head, x), features),
    )


@both_heads
def test_bad_arguments_are_named(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__}: k must be"):
        kind(4, 3, 0)
    with pytest.raises(TypeError, match="n must be"):
        kind(4, 2.5)
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 3, 4\), got \(2, 4\)"):
        kind(4, 3)(torch.ones(2, 4))
    with pytest.raises(
        ValueError, match=r"envelope must broadcast to \(1, 3, 3\), got \(2, 3, 3\)"
    ):
        kind(4, 3)(torch.ones(3, 4), torch.ones(2, 3, 3))
    with pytest.raises(ValueError, match="Det: singular_grad"):
        Det("nan")
