"""The second opinion must itself be right: check it against torch's float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fusezoo import autograd
from fusezoo.autograd import Tensor
from tests.autograd import definitions
from tests.autograd.against_torch import assert_matches_torch

KEEP = np.random.default_rng(0).random((3, 4)) < 0.6


def torch_residual_norm(x, residual, bias, weight, norm_bias):
    total = (x + bias) * torch.from_numpy(KEEP) / 0.6 + 0.5 * residual
    return functional.layer_norm(total, (4,), weight, norm_bias) + total


CASES = {
    "layer_norm": (
        lambda x, w, b: definitions.layer_norm(x, (3, 4), w, b),
        lambda x, w, b: functional.layer_norm(x, (3, 4), w, b),
        [(2, 3, 4), (3, 4), (3, 4)],
    ),
    "rms_norm": (
        lambda x, w: definitions.rms_norm(x, 4, w, weight_offset=1.0),
        lambda x, w: functional.rms_norm(x, (4,), 1 + w),
        [(3, 4), (4,)],
    ),
    "residual_bias": (
        lambda x, r, b, alpha: definitions.residual_bias(x, r, b, alpha=alpha),
        lambda x, r, b, alpha: x + alpha * r + b,
        [(3, 4), (3, 4), (4,), ()],
    ),
    "residual_norm": (
        lambda *args: sum(definitions.residual_norm(*args, alpha=0.5, p=0.4, keep=KEEP)),
        torch_residual_norm,
        [(3, 4), (3, 4), (4,), (4,), (4,)],
    ),
    "bias_gelu": (definitions.bias_gelu, lambda x, b: functional.gelu(x + b), [(3, 4), (4,)]),
    "bias_gelu_tanh": (
        lambda x, b: definitions.bias_gelu(x, b, "tanh"),
        lambda x, b: functional.gelu(x + b, approximate="tanh"),
        [(3, 4), (4,)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_layers(name):
    ours, theirs, shapes = CASES[name]
    rng = np.random.default_rng(1)
    assert_matches_torch(ours, theirs, [rng.normal(size=shape) for shape in shapes])


@pytest.mark.parametrize("engine", [definitions, autograd])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (2, 3, 3, 3), (4, 7, 7), (0, 3, 3), (2, 0, 0)])
def test_determinants(engine, shape):
    a = np.random.default_rng(2).normal(size=shape)
    assert_matches_torch(engine.det, torch.linalg.det, [a])
    assert_matches_torch(
        lambda a: engine.slogdet(a).sign * engine.slogdet(a).logabsdet,
        lambda a: torch.linalg.slogdet(a).sign.detach() * torch.linalg.slogdet(a).logabsdet,
        [a],
    )


def test_zero_convention_applies_to_the_singular_matrix_only():
    a = Tensor([[[1, 2], [2, 4]], [[1, 2], [3, 4]]])
    definitions.det(a, singular_grad="zero").backward()
    assert a.grad.numpy().tolist() == [[[0, 0], [0, 0]], [[4, -3], [-2, 1]]]
