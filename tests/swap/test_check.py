"""`example_inputs`, the report and user rules."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn

from fusezoo import ops
from fusezoo.layers._swap import SwapError, register_swap_rule, swap
from tests.backends import Backend
from tests.swap import norms
from tests.swap.models import NAMES, build, classes, kernels_run
from tests.swap.norms import WIDTH


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_models_pass_in_training_mode(name, dtype):
    model, inputs = build(name)
    inputs = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    report = swap(model.train().to(dtype), example_inputs=inputs)
    assert report.check.output_error < (1e-5 if dtype == torch.float32 else 0.05)
    assert report.check.ran_kernel.keys() == report.swapped.keys()
    assert min(report.check.stock_seconds, report.check.swapped_seconds) > 0


def test_it_tells_which_modules_ran_a_kernel():
    model, inputs = build("gpt2")
    assert all(swap(model.train(), example_inputs=inputs).check.ran_kernel.values())
    model, inputs = build("bert")
    model.spare = nn.LayerNorm(4)
    ran = swap(model.train(), example_inputs=inputs).check.ran_kernel
    assert [name for name in ran if not ran[name]] == ["spare"]


def test_a_fallback_does_not_count_as_a_kernel():
    model, inputs = build("bert")
    with Backend("reference").in_force():
        assert not any(swap(model, example_inputs=inputs).check.ran_kernel.values())
    model, inputs = build("encoder")
    check = swap(model.requires_grad_(False), example_inputs={"src": inputs["src"]}).check
    assert not any(check.ran_kernel.values())
    assert check.gradient_error is None


def test_a_block_held_back_by_a_hook_is_not_credited():
    model, inputs = build("bert")
    model.bert.encoder.layer[0].output.dropout.register_forward_hook(lambda *_: None)
    ran = swap(model, example_inputs=inputs).check.ran_kernel
    assert not ran["bert.encoder.layer.0.output"]
    assert ran["bert.encoder.layer.0.output.LayerNorm"]
    assert ran["bert.encoder.layer.1.output"]


def test_the_check_leaves_no_trace():
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.LayerNorm(4), nn.Linear(4, 1)
    )
    gradient = model[4].weight.grad = torch.ones(1, 4)
    stepped = []
    model[4].bias.register_post_accumulate_grad_hook(stepped.append)
    input = torch.randn(8, 4)
    original, state = input.clone(), copy.deepcopy(model.state_dict())
    torch_rng, python_rng = torch.get_rng_state(), random.getstate()
    with torch.no_grad():
        assert swap(model, example_inputs=input).check.gradient_error < 1e-4
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(input, original)
    assert torch.equal(torch.get_rng_state(), torch_rng)
    assert random.getstate() == python_rng
    assert model[4].weight.grad is gradient
    assert torch.equal(gradient, torch.ones(1, 4))
    assert sum(parameter.grad is not None for parameter in model.parameters()) == 1
    assert model[2].p == 0.3
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert not stepped
    model(input).sum().backward()
    assert len(stepped) == 1


def gated_norm(module, x, gate=None):
    if gate is not None:
        return NotImplemented
    return ops.rms_norm(x, module.g.shape, module.g, module.tiny)


def wrong_output(module, x):
    return 1.002 * gated_norm(module, x)


def wrong_gradient(module, x):
    return ops.rms_norm(x, module.g.shape, 2 * module.g - module.g.detach(), module.tiny)


def no_gradient(module, x):
    return ops.rms_norm(x, module.g.shape, module.g.detach(), module.tiny)


def not_finite(module, x):
    return gated_norm(module, x) * torch.nan


def wrong_in_training(module, x):
    return gated_norm(module, x) + module.training


def crashes(module, x):
    raise KeyError("oops")


def gated_model():
    return nn.Sequential(nn.LayerNorm(WIDTH), norms.GatedNorm(), nn.Linear(WIDTH, 3))


@pytest.mark.parametrize(
    ("forward", "dtype", "message"),
    [
        (wrong_output, torch.float32, "output is off by 0.00"),
        (wrong_gradient, torch.float32, "1 of 6 tensors differ: gradient of 1.g is off by 1 "),
        (wrong_gradient, torch.bfloat16, "gradient of 1.g is off by"),
        (no_gradient, torch.float32, "gradient of 1.g is missing"),
        (not_finite, torch.float32, "not finite"),
        (wrong_in_training, torch.float32, "output is off"),
        (crashes, torch.float32, "once swapped.*KeyError"),
    ],
)
def test_a_mismatch_undoes_the_swap(forward, dtype, message):
    model = gated_model().to(dtype)
    stock = classes(model)
    with register_swap_rule(norms.GatedNorm, forward), pytest.raises(SwapError, match=message):
        swap(model, example_inputs=torch.randn(5, WIDTH, dtype=dtype))
    assert classes(model) == stock
    assert not any(module._forward_hooks for module in model.modules())


class Drifting(nn.Sequential):
    calls = 0

    def forward(self, input):
        self.calls += 1
        return super().forward(input) + self.calls


class Silent(nn.Sequential):
    def forward(self, input):
        return None


@pytest.mark.parametrize(
    ("cls", "width", "message"),
    [
        (nn.Sequential, 5, "fails on example_inputs before the swap"),
        (Drifting, 4, "different outputs each time"),
        (Silent, 4, "no tensor to compare"),
    ],
)
def test_a_check_that_cannot_be_made_says_why(cls, width, message):
    model = cls(nn.LayerNorm(4))
    with pytest.raises(SwapError, match=message):
        swap(model, example_inputs=(torch.randn(2, width),))
    assert type(model[0]) is nn.LayerNorm


def test_a_model_on_meta_cannot_be_checked():
    with pytest.raises(ValueError, match="on meta"):
        swap(nn.LayerNorm(4, device="meta"), example_inputs=torch.randn(4))


def test_a_registered_rule_runs_declines_and_pickles():
    stock = gated_model()
    model = copy.deepcopy(stock)
    input = torch.randn(5, WIDTH)
    with register_swap_rule(norms.GatedNorm, gated_norm):
        report = swap(model, example_inputs=input)
    assert report.check.ran_kernel["1"]
    model = pickle.loads(pickle.dumps(model))
    with kernels_run() as kernels:
        torch.testing.assert_close(model[1](input), stock[1](input))
        assert torch.equal(model[1](input, gate=input), stock[1](input, gate=input))
    assert kernels == {"norm": 1}
    assert "1" in swap(stock).skipped


def test_a_rule_does_not_reach_subclasses_with_their_own_forward():
    with register_swap_rule(norms.Scaled, gated_norm):
        assert not swap(norms.ClampedNorm()).swapped


def test_a_rule_can_opt_a_class_out():
    stock, inputs = build("bert")
    model = copy.deepcopy(stock.train())
    with register_swap_rule(nn.Dropout, None):
        assert "registered rule" in swap(model).skipped["bert.embeddings.dropout"]
    logits = []
    for each in (stock, model):
        torch.manual_seed(0)
        logits.append(each(**inputs).logits)
    torch.testing.assert_close(*logits)


@pytest.mark.parametrize("arguments", [(int, None), (nn.ReLU(), None), (nn.ReLU, nn.GELU)])
def test_bad_rules(arguments):
    with pytest.raises(TypeError, match="must be"):
        register_swap_rule(*arguments)


def test_the_report_is_a_short_table():
    model = nn.Sequential(*(nn.LayerNorm(WIDTH) for _ in range(30)), nn.Dropout())
    model.append(norms.ClampedNorm())
    lines = str(swap(model, example_inputs=torch.randn(3, WIDTH))).splitlines()
    assert lines[0] == "fusezoo swapped 31 modules and skipped 1"
    assert lines[2].split() == ["swapped", "LayerNorm", "30", "30", "0", "FusedLayerNorm"]
    assert "masks differ" in lines[3]
    assert lines[4].split() == ["skipped", "ClampedNorm", "1", "31", "it", "also", "calls", "clamp"]
    assert lines[5].startswith("With dropout off, outputs match")
    assert lines[6].startswith("Step time: stock")
    assert len(lines) == 7
