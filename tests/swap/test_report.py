"""The report lists what was left, the bound of the check, and the devices without kernels."""

import pytest
import torch
import transformers
from torch import nn

from fusezoo.layers import FusedLayerNorm, register_swap_rule, swap
from tests.backends import Backend
from tests.swap.models import (
    NAMES,
    assert_matches_float64,
    assert_same_results,
    build,
    kernels_run,
    results,
    twins,
    without_kernels,
    wrap,
)


def test_llamas_blocks_are_listed():
    report = swap(build("llama")[0])
    assert not report.skipped
    assert report.swapped["model.layers.0"] == "residual + rms_norm"
    assert report.swapped["model.layers.0.self_attn"].startswith("rotary")
    assert report.swapped["model.layers.0.mlp"] == "swiglu, recomputed for down_proj in backward"


def test_what_lora_and_hooks_hold_back_is_listed():
    model, _ = build("gpt2")
    wrap(model, "transformer.h.0.mlp.c_fc")
    wrap(model, "transformer.h.0.attn.c_proj")
    model.transformer.h[1].attn.register_forward_hook(lambda *_: None)
    report = swap(model)
    assert report.skipped == {
        "transformer.h.0.mlp": "its c_fc is a LowRank, not a plain linear layer"
    }
    assert "attn.c_proj is a LowRank" in report.swapped["transformer.h.0"]
    assert "not while attn has a hook" in report.swapped["transformer.h.1"]


@pytest.mark.parametrize(
    ("name", "options", "path", "reason"),
    [
        ("bert", {"hidden_act": "silu"}, "bert.encoder.layer.0.intermediate", "SiLU"),
        ("llama", {"hidden_act": "quick_gelu"}, "model.layers.0.mlp", "not a plain SiLU or GELU"),
        ("olmo2", {}, "model.layers.0", "its norms come before its residual sums"),
    ],
)
def test_other_mlps_are_listed(name, options, path, reason):
    assert reason in swap(build(name, **options)[0]).skipped[path]


def test_mlps_whose_parts_are_not_children_are_listed():
    assert "gelu is a module that others share" in swap(build("roberta")[0]).skipped["lm_head"]
    config = transformers.MixtralConfig(
        vocab_size=16, hidden_size=32, intermediate_size=16, num_hidden_layers=1
    )
    skipped = swap(transformers.MixtralModel(config)).skipped
    assert "applies its weights itself" in skipped["layers.0.mlp.experts"]


def test_a_block_says_that_cross_attention_is_not_joined():
    report = swap(build("gpt2", add_cross_attention=True)[0])
    assert report.swapped["transformer.h.0"].endswith("only without encoder_hidden_states")


def test_a_sequential_mlp_is_listed():
    report = swap(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)))
    assert list(report.swapped) == ["1"]
    assert "nn.Sequential" in report.skipped[""]


@pytest.mark.parametrize(("name", "path"), [("gpt2", "transformer.h.0"), ("vit", "vit.layers.0")])
def test_a_block_whose_dropout_was_opted_out_is_listed(name, path):
    with register_swap_rule(nn.Dropout, None):
        assert "not the plain torch layer" in swap(build(name)[0]).skipped[path]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_names_its_bound(dtype):
    model, inputs = build("gpt2")
    report = swap(model.to(dtype), example_inputs=inputs)
    check = report.check
    assert check.output_error <= check.output_bound
    assert check.gradient_error <= check.gradient_bound
    assert (check.gradient_bound == 1e-4) == (dtype == torch.float32)
    assert f"to {check.gradient_error:.1e} (bound {check.gradient_bound:.1e}" in str(report)
    assert ("rounding noise" in str(report)) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("name", NAMES)
def test_without_kernels_a_model_runs_its_own_code(name):
    """The same ops in the same order, and so the same bits, torch's masks included."""
    stock, swapped, inputs = twins(name, **{"hidden_dropout_prob": 0.1} if name == "vit" else {})

    def step(model):
        torch.manual_seed(0)
        with without_kernels(), torch.profiler.profile() as profile:
            found = results(model.train(), inputs)
        return found, [event.name for event in profile.events()]

    (actual, ops), (expected, stock_ops) = step(swapped), step(stock)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert ops == stock_ops
    with kernels_run() as kernels:
        swapped(**inputs)
    assert kernels


def test_the_report_follows_the_device():
    stock, inputs = build("bert")
    model, _ = build("bert")
    with without_kernels():
        report = swap(model)
        assert "no kernels for cpu: there, modules run their own code" in str(report)
    assert "no kernels" not in str(report)
    with kernels_run() as kernels:
        assert_matches_float64(model, stock, inputs)
    assert kernels["residual_norm"] == 4


def test_the_reference_runs_when_it_is_asked_for(monkeypatch):
    model = nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.Dropout())
    report, input = swap(model), torch.randn(5, 4)
    torch.manual_seed(0)
    expected = model(input)
    for name in ("layer_norm", "rms_norm", "dropout"):
        monkeypatch.delattr(nn.functional, name)
    with Backend("reference").in_force(), kernels_run() as kernels:
        torch.manual_seed(0)
        torch.testing.assert_close(model(input), expected)
        assert "FUSEZOO_BACKEND=reference" in str(report)
    assert not kernels


def test_without_kernels_a_built_layer_still_takes_any_dtypes():
    with without_kernels():
        assert FusedLayerNorm(4).double()(torch.randn(2, 4)).dtype == torch.float32


def test_the_comparison_sees_an_error_in_a_small_gradient():
    expected = {"large": torch.ones(3), "small": torch.full((3,), 1e-5)}
    with pytest.raises(AssertionError, match="small is off"):
        assert_same_results(expected | {"small": expected["small"] * 1.01}, expected)
