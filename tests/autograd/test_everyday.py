"""What someone who knows NumPy or torch reaches for first."""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, valid_tuple_axes

from fusezoo import autograd as ag
from fusezoo.autograd import Tensor
from tests.autograd.against_torch import assert_matches_torch

pytestmark = pytest.mark.filterwarnings("error")

CASES = [
    (lambda x, y: x.T * y.T, lambda x, y: (x * y).permute(2, 1, 0)),
    (lambda x, y: abs(x) + y.abs().sqrt(), lambda x, y: x.abs() + y.abs().sqrt()),
    (lambda x, y: ag.max(x) * y.min(axis=1), lambda x, y: x.max() * y.amin(1)),
    (lambda x, y: x.sum(axis=0) * y.mean(axis=0), lambda x, y: x.sum(0) * y.mean(0)),
    (
        lambda x, y: ag.softmax(x, axis=0) + ag.log_softmax(y, axis=1),
        lambda x, y: x.softmax(0) + y.log_softmax(1),
    ),
    (
        lambda x, y: ag.concatenate([x, y[:, :1], x[:, :0], x], axis=-2) ** 2,
        lambda x, y: torch.cat([x, y[:, :1], x], -2) ** 2,
    ),
    (lambda x, y: ag.stack((x, y, x), -1) ** 2, lambda x, y: torch.stack((x, y, x), -1) ** 2),
    (lambda x, y: ag.where((x > y) & ~(y > 0), x, y), lambda x, y: x.where((x > y) & (y <= 0), y)),
    (lambda x, y: x[x < y] * y[x < y].tanh(), lambda x, y: (x * y.tanh())[x < y]),
]


@pytest.mark.parametrize(("ours", "theirs"), CASES)
def test_values_and_two_orders_of_derivatives(ours, theirs):
    arrays = list(np.random.default_rng(0).normal(size=(2, 2, 3, 4)))
    assert_matches_torch(ours, theirs, arrays)

    def our_slope(x, y):
        (ours(x, y) ** 2).backward(create_graph=True)
        slope, x.grad, y.grad = x.grad + y.grad, None, None
        return slope

    def their_slope(x, y):
        return sum(torch.autograd.grad((theirs(x, y) ** 2).sum(), (x, y), create_graph=True))

    assert_matches_torch(our_slope, their_slope, arrays)


@given(st.data(), array_shapes(max_side=3), st.booleans())
def test_equal_maxima_share_the_gradient(data, shape, keepdims):
    axes = data.draw(valid_tuple_axes(len(shape), min_size=1))
    array = np.random.default_rng(0).integers(0, 2, shape).astype(float)
    assert_matches_torch(
        lambda x: x.max(axis=axes, keepdims=keepdims), lambda x: x.amax(axes, keepdims), [array]
    )


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_are_boolean_constants(name):
    holds, a, b = getattr(operator, name), np.array([1, 2, np.nan]), np.array([[2.0], [1.0]])
    for left, right in [(Tensor(a), Tensor(b)), (Tensor(a), b), (a, Tensor(b))]:
        result = holds(left, right)
        assert (result.dtype, result.requires_grad) == (bool, False)
        assert result.tolist() == holds(a, b).tolist()
    assert holds(2, Tensor(a)).tolist() == holds(2, a).tolist()


def test_tensors_stay_hashable_and_differ_from_other_things():
    a, twin = Tensor([1, 2]), Tensor([1, 2])
    assert {a: "a", twin: "twin"}[twin] == "twin"
    assert a not in (None, "a")
    with pytest.raises(TypeError, match="not supported"):
        operator.lt(a, None)


def test_accuracy_from_argmax():
    logits = Tensor([[1, 3], [5, 2], [0, 0]])
    guesses = logits.argmax(axis=1)
    assert (guesses.tolist(), logits.argmax().item(), logits.argmin(0).tolist()) == (
        [1, 0, 0],
        2,
        [2, 2],
    )
    assert logits[np.arange(3), guesses].tolist() == logits.max(dim=1).tolist() == [3, 5, 0]
    assert (guesses == np.array([1, 1, 0])).mean().item() == 2 / 3


def test_items_and_formatting():
    assert Tensor([[2.5]]).item() == 2.5
    assert f"{Tensor(2 / 3):.3f} {Tensor([1, 2 / 3]):.1f}" == "0.667 [1.0, 0.7]"
    assert f"{Tensor(2.0)}" == str(Tensor(2.0))
    with pytest.raises(ValueError, match=r"one element, got shape \(2,\)"):
        Tensor([1, 2]).item()


def test_joining_keeps_dtypes_and_takes_arrays():
    narrow, whole = Tensor([1, 2], dtype=np.float32), Tensor([0, 1], requires_grad=False)
    assert ag.concatenate([narrow, whole, [5]]).dtype == np.float32
    assert ag.stack([whole, whole]).dtype == whole.dtype
    assert ag.stack(part for part in (narrow[0], 7)).tolist() == [1, 7]


def test_kinks_nan_and_both_names_of_an_axis():
    x = Tensor([0, -2, np.nan])
    (abs(x[:2]).sum() + x.max()).backward()
    assert x.grad.tolist() == [0, -1, 1]
    with pytest.raises(TypeError, match="dim and axis"):
        x.sum(0, axis=0)
