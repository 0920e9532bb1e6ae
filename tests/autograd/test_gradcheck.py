"""gradcheck accepts right gradients, rejects slightly wrong ones, and vouches for second order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusezoo import autograd as ag
from fusezoo.autograd import Tensor, TensorOp, gradcheck
from tests.autograd import definitions

FUNCTIONS = {
    "exp": ag.exp,
    "log": lambda x: (x * x + 1).log(),
    "sigmoid": ag.sigmoid,
    "tanh": ag.tanh,
    "erf": ag.erf,
    "relu": lambda x: x.relu() * x + x,
    "softmax": ag.softmax,
    "divide": lambda x: x / (x.transpose() ** 2 + 1),
    "power": lambda x: x.exp() ** x[0],
    "matmul": lambda x: x @ x[0],
    "det": ag.det,
    "slogdet": lambda x: ag.slogdet(x + 5 * np.eye(3)).logabsdet,
    "layer_norm": lambda x: definitions.layer_norm(x, 3),
}


class Misreport(TensorOp):
    def __init__(self, factor):
        self.factor = factor

    def compute(self, a):
        return a

    def gradient(self, out_grad, node):
        return out_grad * self.factor


def derivative_of(function):
    def derivative(x):
        x.grad = None
        output = function(x)
        output.backward(np.random.default_rng(0).normal(size=output.shape), create_graph=True)
        return x.grad

    return derivative


@given(
    name=st.sampled_from(sorted(FUNCTIONS)),
    seed=st.integers(0, 1000),
    scale=st.sampled_from([1e-12, 1.0, 1e12]),
    factor=st.sampled_from([0.999, 1.001]),
)
def test_rejects_a_gradient_that_is_a_thousandth_off_at_any_scale(name, seed, scale, factor):
    x = np.random.default_rng(seed).normal(size=(3, 3))
    assert gradcheck(lambda x: FUNCTIONS[name](Misreport(1)(x)) * scale, x)
    assert not gradcheck(
        lambda x: FUNCTIONS[name](Misreport(factor)(x)) * scale, x, raise_exception=False
    )


@pytest.mark.parametrize("factor", [1.001, 0, np.nan, np.inf])
def test_names_the_one_wrong_element(factor):
    wrong = Misreport(np.array([1, factor]))
    with pytest.raises(AssertionError, match=r"input 1\[1\]"):
        gradcheck(lambda a, b: (a * wrong(b)).sum(), [np.ones(2), np.ones(2)])


def test_rejects_a_detached_result():
    assert not gradcheck(Tensor.detach, Tensor([1.0]), raise_exception=False)


@pytest.mark.parametrize(
    "function", [lambda x: x**3, lambda x: definitions.layer_norm(x, 3).sum(), lambda x: x + 1e6]
)
def test_accepts_zero_gradients_and_noisy_differences(function):
    assert gradcheck(function, Tensor([0, 1, 4], dtype="float32"))


def test_leaves_gradients_alone():
    x, weight = Tensor([1.0]), Tensor([2.0])
    with ag.no_grad():
        assert gradcheck(lambda x: x * weight, x)
    assert (x.grad, weight.grad) == (None, None)


def test_refuses_to_check_nothing():
    with pytest.raises(ValueError, match="nothing to check"):
        gradcheck(ag.exp, Tensor([1.0], requires_grad=False))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name):
    assert gradcheck(derivative_of(FUNCTIONS[name]), np.random.default_rng(0).normal(size=(3, 3)))


@pytest.mark.parametrize("det", [ag.det, definitions.det])
@pytest.mark.parametrize("rank", range(5))
def test_second_derivatives_of_det_at_every_rank(det, rank):
    left, right = np.random.default_rng(rank).integers(-3, 4, (2, 4, rank))
    a = Tensor(left @ right.T)
    slopes, a.grad = derivative_of(det)(a), None
    slopes[0, 0].backward()
    # det is linear in each entry, so a difference of any size is exact.
    moved = Tensor(a.numpy() + np.diag([1, 0, 0, 0]))
    expected = derivative_of(det)(moved).numpy() - slopes.numpy()
    np.testing.assert_allclose(a.grad.numpy(), expected, atol=1e-10)
