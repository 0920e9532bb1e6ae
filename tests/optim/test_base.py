"""The base serves a rule with other states than momentum's, here one with no kernel."""

import math

import pytest
import torch

from fusezoo.ops._multi_tensor.batch import Rule
from fusezoo.optim._base import MergedOptimizer
from tests.optim.oracle import LAYOUTS, assert_rounded, give_grads, parameter


def two_averages(weight, grad, states, lr, weight_decay, beta):
    mean, square = (beta * s + (1 - beta) * g for s, g in zip(states, (grad, grad**2), strict=True))
    return weight - lr * (mean / (1 + square) + weight_decay * weight), [mean, square]


class TwoAverages(MergedOptimizer):
    _rule = Rule(lambda *_: False, two_averages, ("means", "squares"))
    _state_keys = ("mean", "square")
    _stock_name, _stock_options = "nothing else", ("beta",)

    def __init__(self, params):
        options = {"lr": 0.1, "beta": 0.5, "weight_decay": 0.1, "maximize": False}
        options |= {"rescale_grad": 1, "max_grad_norm": 2, "master_weights": True, "offload": False}
        super().__init__(params, options)

    def _settings(self, group):
        return (group["beta"],)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_new_rule_gets_masters_clipping_layouts_and_state_dicts(dtype):
    params = [torch.nn.Parameter(lay(torch.randn(3, 4).to(dtype))) for lay in LAYOUTS.values()]
    exact = [parameter(param, dtype=torch.float64) for param in params]
    states = [[0, 0] for _ in params]
    optimizer = TwoAverages(params)
    for _ in range(3):
        give_grads(params, exact)
        optimizer.step()
        clip = 2 / (math.hypot(*(weight.grad.norm() for weight in exact)) + 1e-6)
        for i, weight in enumerate(exact):
            grad = weight.grad * clip
            weight.data, states[i] = two_averages(weight.data, grad, states[i], 0.1, 0.1, 0.5)
        saved, optimizer = optimizer.state_dict(), TwoAverages(params)
        optimizer.load_state_dict(saved)
    for param, weight, (mean, square) in zip(params, exact, states, strict=True):
        assert_rounded(param, weight.detach())
        assert_rounded(optimizer.state[param]["mean"], mean)
        assert_rounded(optimizer.state[param]["square"], square)
