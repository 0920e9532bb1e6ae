"""Values and gradients of the ops, at the inputs where small engines tend to go wrong."""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from fusezoo import autograd as ag
from fusezoo.autograd import Tensor
from tests.autograd import definitions
from tests.autograd.against_torch import assert_matches_torch

pytestmark = pytest.mark.filterwarnings("error")

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]
# Each takes the engine's module and a tensor with at least one axis, and keeps it so.
UNARY = [
    lambda m, x: -x,
    lambda m, x: m.exp(m.tanh(x)),
    lambda m, x: m.log(x * x + 1),
    lambda m, x: m.relu(x - 0.1),
    lambda m, x: m.sigmoid(x),
    lambda m, x: m.erf(x),
    lambda m, x: m.softmax(x, -1),
    lambda m, x: m.log_softmax(x, 0),
    lambda m, x: 2 - x / 3,
    lambda m, x: x + x.sum(0),
    lambda m, x: x * x.mean(-1)[..., None],
    lambda m, x: x[[0] * len(x)] + x,
    lambda m, x: x.reshape((-1,)).reshape(x.shape) ** 2,
]
BINARY = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - b,
    lambda m, a, b: a * b,
    lambda m, a, b: a / (b * b + 0.5),
    lambda m, a, b: (m.sigmoid(a) + 0.5) ** m.tanh(b),
    lambda m, a, b: (a[..., None] @ b[..., None, :]).sum(-1),
]
EXPRESSIONS = st.recursive(
    st.integers(0, 2),
    lambda parts: (
        st.tuples(st.sampled_from(UNARY), parts) | st.tuples(st.sampled_from(BINARY), parts, parts)
    ),
    max_leaves=8,
)


def evaluate(expression, module, inputs):
    if isinstance(expression, int):
        return inputs[expression]
    op, *operands = expression
    return op(module, *(evaluate(operand, module, inputs) for operand in operands))


def gradient(function, *values, dtype=np.float64):
    inputs = [Tensor(value, dtype=dtype) for value in values]
    function(*inputs).backward()
    return [x.grad.numpy() for x in inputs]


@settings(max_examples=200)
@given(EXPRESSIONS, mutually_broadcastable_shapes(num_shapes=3, min_dims=1, max_side=3))
def test_random_expressions_match_torch(expression, shapes):
    rng = np.random.default_rng(0)
    assert_matches_torch(
        lambda *inputs: evaluate(expression, ag, inputs),
        lambda *inputs: evaluate(expression, torch, inputs),
        [rng.normal(size=shape) for shape in shapes.input_shapes],
    )


@given(mutually_broadcastable_shapes(signature=np.matmul.signature, max_side=3))
def test_matmul_of_vectors_and_broadcast_batches(shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in shapes.input_shapes]
    assert_matches_torch(Tensor.matmul, torch.matmul, arrays)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.sum(0), lambda x: x.sum(0)),
        (lambda x: ag.summation(x, (0, -1)), lambda x: x.sum((0, -1))),
        (lambda x: x.sum(1, keepdims=True), lambda x: x.sum(1, keepdim=True)),
        (lambda x: x.transpose(), lambda x: x.mT),
        (lambda x: ag.transpose(x, (0, 2)), lambda x: x.transpose(0, 2)),
        (lambda x: x.reshape(-1, 2), lambda x: x.reshape(-1, 2)),
        (lambda x: x[:, :1].broadcast_to((5, 2, 3, 4)), lambda x: x[:, :1].expand(5, 2, 3, 4)),
        (lambda x: x[x.numpy() > 0], lambda x: x[x > 0]),
        (lambda x: x[Tensor([1, 0, 1], requires_grad=False)[::2]], lambda x: x[[1, 1]]),
        (lambda x: x[1, 2, 3], lambda x: x[1, 2, 3]),
        (lambda x: sum(x), lambda x: x.sum(0)),
        (lambda x: ag.divide_scalar(ag.add_scalar(x, 2), 3), lambda x: (x + 2) / 3),
        (lambda x: ag.power_scalar(ag.mul_scalar(x, 2), 3), lambda x: (x * 2) ** 3),
    ],
)
def test_shapes_indexing_and_scalar_functions(ours, theirs):
    assert_matches_torch(ours, theirs, [np.random.default_rng(0).normal(size=(2, 3, 4))])


@pytest.mark.parametrize("op", [*ARITHMETIC, operator.matmul])
def test_an_array_on_either_side(op):
    array, x = np.random.default_rng(0).uniform(1, 2, (2, 3, 3))
    assert_matches_torch(lambda x: op(array, x), lambda x: op(torch.tensor(array), x), [x])
    assert_matches_torch(lambda x: op(x, array), lambda x: op(x, torch.tensor(array)), [x])


@pytest.mark.parametrize("op", ARITHMETIC)
@pytest.mark.parametrize("other", [3, 2.5, np.float64(2.5), np.array(3)])
@pytest.mark.parametrize("value", [2.0, [2.0]])
def test_scalars_and_integers_on_either_side_keep_float32(op, other, value):
    x = Tensor(value, dtype="float32")
    for result, expected in [(op(x, other), op(2.0, other)), (op(other, x), op(other, 2.0))]:
        assert result.dtype == np.float32
        assert float(result) == pytest.approx(expected)


def test_each_gradient_has_the_dtype_of_its_tensor():
    narrow, wide = Tensor(np.ones(2, np.float32)), Tensor(np.ones(2))
    (narrow * wide).backward()
    narrow.exp().backward(np.ones(2))
    assert (narrow.grad.dtype, wide.grad.dtype) == (np.float32, np.float64)


def test_a_broadcast_gradient_is_summed_in_a_wide_dtype():
    bias = Tensor(np.zeros(2, np.float16))
    (np.ones((4096, 2), np.float16) + bias).backward()
    assert bias.grad.numpy().tolist() == [4096, 4096]


def test_softmax_and_sigmoid_at_extremes():
    rows = Tensor([[1000, 1000], [-1000, -1000], [0, -np.inf]])
    assert ag.softmax(rows).numpy().tolist() == [[0.5, 0.5], [0.5, 0.5], [1, 0]]
    assert gradient(lambda x: ag.softmax(x)[0], [1000, 1000])[0].tolist() == [0.25, -0.25]
    assert ag.sigmoid(Tensor([-1000, 1000])).numpy().tolist() == [0, 1]
    (slopes,) = gradient(Tensor.sigmoid, [-1000, -50, 50, 1000])
    np.testing.assert_allclose(slopes, [0, np.exp(-50), np.exp(-50), 0], rtol=1e-14)


def test_powers_at_zero():
    assert gradient(lambda x: x**0, [0, 5e-324, 2])[0].tolist() == [0, 0, 0]
    base, exponent = gradient(operator.pow, [0, 0, 0], [0, 1, 2])
    assert (base.tolist(), exponent.tolist()) == ([0, 1, 0], [0, 0, 0])


@pytest.mark.parametrize(("dtype", "value"), [("f8", 1e-200), ("f8", 1e200), ("f4", 1e-30)])
def test_divisor_is_never_squared(dtype, value):
    gradients = gradient(operator.truediv, value, value, dtype=dtype)
    np.testing.assert_allclose(gradients, [1 / value, -1 / value], rtol=1e-6)


def test_relu_passes_nan_on():
    np.testing.assert_equal(Tensor([-1, np.nan, 2]).relu().numpy(), [0, np.nan, 2])


@pytest.mark.parametrize("det", [ag.det, definitions.det])
@pytest.mark.parametrize(
    ("matrix", "cofactors"),
    [
        ([[0]], [[1]]),
        ([[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (np.diag([2, 3, 0]), np.diag([0, 0, 6])),
        (np.arange(1, 10).reshape(3, 3), [[-3, 6, -3], [6, -12, 6], [-3, 6, -3]]),
        (np.zeros((4, 4)), np.zeros((4, 4))),
    ],
)
def test_gradient_of_det_at_singular_matrices(det, matrix, cofactors):
    np.testing.assert_allclose(gradient(det, matrix)[0], cofactors, atol=1e-13)


def test_det_does_not_overflow_on_the_way():
    assert float(ag.det(Tensor(np.diag([1e200, 1e200, 1e-200, 1e-200])))) == pytest.approx(1)


def test_a_singular_or_nan_matrix_spoils_only_itself():
    a = Tensor([[[1, 2], [2, 4]], [[1, 2], [2, 4]], [[np.nan, 0], [0, 1]], [[0, 2], [4, 0]]])
    sign, logabsdet = ag.slogdet(a)
    np.testing.assert_equal(sign.numpy(), [0, 0, np.nan, -1])
    np.testing.assert_allclose(logabsdet.numpy(), [-np.inf, -np.inf, np.nan, np.log(8)])
    logabsdet.backward([1, 0, 1, 1])
    np.testing.assert_equal(a.grad.numpy()[:, 0, 1], [np.nan, 0, np.nan, 0.5])
    np.testing.assert_allclose(gradient(ag.det, a)[0][:, 0, 1], [-2, -2, np.nan, -4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.transpose((0, 1, 2)), ValueError, "two axes"),
        (lambda x: x.transpose((0, 3)), ValueError, "out of bounds"),
        (lambda x: x.sum(3), ValueError, "out of bounds"),
        (lambda x: x @ x, ValueError, "cannot multiply shapes"),
        (lambda x: x @ 2, ValueError, "cannot multiply shapes"),
        (ag.det, ValueError, "square"),
        (ag.slogdet, ValueError, "square"),
        (lambda x: x + "text", TypeError, "real numbers"),
        (lambda x: x * 1j, TypeError, "real numbers"),
        (lambda x: Tensor([1], dtype=int), TypeError, "floating"),
        (np.asarray, TypeError, "lose this Tensor's gradient"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor(np.ones((2, 3, 4))))
