import copy
import itertools
import random
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from fusezoo.layers import FusedDropout, FusedLayerNorm, FusedRMSNorm
from fusezoo.layers._swap import swap
from tests.swap import norms
from tests.swap.models import kernels_run, randomize_vectors, results
from tests.swap.norms import WIDTH

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LIBRARY_NORMS = [LlamaRMSNorm, Olmo2RMSNorm, T5LayerNorm, GemmaRMSNorm, CohereLayerNorm]


def pair(module):
    swapped = copy.deepcopy(randomize_vectors(module))
    assert list(swap(swapped).swapped) == [""]
    return module, swapped


@pytest.mark.parametrize(
    ("stock", "fused"),
    [
        (nn.LayerNorm(4), FusedLayerNorm),
        (nn.RMSNorm(4), FusedRMSNorm),
        (nn.Dropout(), FusedDropout),
    ],
)
def test_torch_layers_become_the_fused_layers(stock, fused):
    swapped = pair(stock)[1]
    assert type(swapped) is fused
    with kernels_run() as kernels:
        swapped(torch.randn(3, 4))
    assert sum(kernels.values()) == 1


@pytest.mark.parametrize("cls", norms.GENUINE)
@pytest.mark.parametrize("scale", [1e-3, 1.0])
def test_unlisted_norms_are_recognised(cls, scale):
    stock, swapped = (nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), m) for m in pair(cls()))
    swapped.load_state_dict(stock.state_dict())
    inputs = {"input": scale * torch.randn(2, WIDTH, WIDTH, WIDTH)}
    with kernels_run() as kernels:
        actual = results(swapped.double(), inputs)
    assert sum(kernels.values()) == 1
    torch.testing.assert_close(actual, results(stock.double(), inputs))
    assert isinstance(swapped[1], cls)
    assert isinstance(swapped[1], FusedLayerNorm) == issubclass(cls, nn.LayerNorm)


@pytest.mark.parametrize(("cls", "reason"), norms.LOOK_ALIKES.items())
def test_look_alikes_are_skipped_without_a_trace(cls, reason):
    module = cls()
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    report = swap(module)
    assert not report.swapped
    assert re.search(reason, report.skipped[""])
    assert type(module) is cls
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert not getattr(module, "seen", None)
    assert all(parameter.grad is None for parameter in module.parameters())


@given(
    kind=st.sampled_from(["layer", "rms"]),
    width=st.integers(3, 300),
    eps=st.sampled_from([0.0, 1e-12, 1e-8, 1.2345e-6, 1e-5, 1e-2]),
    offset=st.sampled_from([0.0, 1.0]),
)
def test_any_formula_is_recovered_from_behaviour_alone(kind, width, eps, offset):
    class Hidden(norms.Scaled):
        def forward(self, x):
            x = x - x.mean(-1, keepdim=True) if kind == "layer" else x
            return (self.g + offset) * x * (x.square().mean(-1, keepdim=True) + eps) ** -0.5

    stock, swapped = pair(Hidden(width).double())
    input = torch.randn(4, width, dtype=torch.float64) * (eps**0.5 or 1)
    torch.testing.assert_close(swapped(input), stock(input), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("cls", LIBRARY_NORMS)
@pytest.mark.parametrize("autocast", [False, True])
def test_each_class_keeps_its_output_dtype(cls, autocast):
    stock, swapped = pair(cls(WIDTH))
    for input_dtype, weight_dtype in itertools.product(FLOATS, FLOATS):
        input = torch.randn(5, WIDTH).to(input_dtype)
        with torch.autocast("cpu", enabled=autocast), kernels_run() as kernels:
            actual = copy.deepcopy(swapped).to(weight_dtype)(input)
            expected = copy.deepcopy(stock).to(weight_dtype)(input)
        assert sum(kernels.values()) == 1
        assert actual.dtype == expected.dtype
        eps = max(torch.finfo(d).eps for d in (input_dtype, weight_dtype, torch.float32))
        torch.testing.assert_close(actual, expected, rtol=4 * eps, atol=4 * eps)


def test_gemma_adds_its_one_in_float32():
    stock, swapped = pair(GemmaRMSNorm(256).bfloat16())
    input = torch.randn(16, 256).bfloat16()
    exact = copy.deepcopy(stock).double()(input.double()).bfloat16()
    assert (swapped(input) != exact).float().mean() < 1e-3


@pytest.mark.parametrize(
    ("cls", "differs"),
    [(LlamaRMSNorm, True), (T5LayerNorm, True), (Olmo2RMSNorm, False), (GemmaRMSNorm, False)],
)
def test_report_tells_where_the_rounding_order_differs(cls, differs):
    assert ("rounding order" in swap(cls(WIDTH)).swapped[""]) == differs


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "gelu_accurate"]
)
def test_gelus_are_recognised(name):
    stock, swapped = pair(ACT2FN[name])
    input = 3 * torch.randn(100, dtype=torch.float64)
    with kernels_run() as kernels:
        torch.testing.assert_close(swapped(input), stock(input), rtol=0, atol=1e-9)
    assert kernels == {"bias_gelu": 1}


@pytest.mark.parametrize(
    "name", ["quick_gelu", "gelu_10", "silu", "relu", "mish", "linear", "tanh"]
)
def test_other_activations_stay(name):
    assert not swap(ACT2FN[name]).swapped


def test_each_instance_is_judged_by_its_own_settings():
    model = nn.ModuleList([LlamaRMSNorm(WIDTH, 1e-6), LlamaRMSNorm(WIDTH, 1e-2)])
    model.extend([nn.GELU(), nn.GELU("tanh")])
    stock = copy.deepcopy(model.double())
    assert len(swap(model).swapped) == 4
    input = torch.randn(3, WIDTH, dtype=torch.float64)
    for swapped, original in zip(model, stock, strict=True):
        torch.testing.assert_close(swapped(input), original(input), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (norms.Scaled, "tiny", 0.5),
        (nn.GELU, "approximate", "tanh"),
        (norms.FunctionalLayerNorm, "bias", nn.Parameter(torch.ones(WIDTH))),
    ],
)
def test_a_setting_changed_later_takes_effect(build, name, value):
    stock, swapped = pair(build())
    setattr(stock, name, value)
    setattr(swapped, name, value)
    input = torch.randn(3, WIDTH)
    assert torch.equal(swapped(input), stock(input))


def test_calls_that_probes_did_not_cover_go_to_the_stock_forward():
    stock, swapped = pair(LlamaRMSNorm(WIDTH))
    input, column = torch.randn(3, WIDTH), torch.randn(3, 1)
    assert torch.equal(swapped(hidden_states=input), stock(input))
    assert torch.equal(swapped(column), stock(column))
    assert torch.equal(swapped(input.long()), stock(input.long()))


@pytest.mark.parametrize("build", [norms.Scaled, norms.WeightlessNorm, nn.GELU, nn.Dropout])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 3, 1, 2), (1, 2, 0, 3)])
def test_output_strides_are_kept(build, order):
    stock, swapped = pair(build())
    input = torch.randn(2, WIDTH, WIDTH, WIDTH).permute(order)
    assert swapped(input).stride() == stock(input).stride()
    torch.testing.assert_close(swapped.eval()(input), stock.eval()(input))


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_probing_ignores_the_callers_modes(context):
    module = norms.Scaled()
    with context():
        assert swap(module).swapped
