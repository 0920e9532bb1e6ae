"""Whatever `swap` assumed is still true at the call, or the module runs its own code."""

import copy
import functools
import pickle
import sys
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation
from transformers.models.bert.modeling_bert import BertOutput
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Attention, GPT2Block
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from fusezoo.layers import FusedLayerNorm, swap
from tests.swap import norms
from tests.swap.models import assert_matches_float64, kernels_run, main_output, twins
from tests.swap.norms import WIDTH

EPS = 1e-6
SETTINGS = {"eps": 1e-6}


def bent(method):
    """`wraps` gives the patch the original's name and module."""

    @functools.wraps(method)
    def patched(*args, **kwargs):
        output = method(*args, **kwargs)
        return (output[0].sin(), *output[1:]) if isinstance(output, tuple) else output.sin()

    return patched


@pytest.mark.parametrize(
    ("name", "cls", "method"),
    [
        ("encoder", nn.TransformerEncoderLayer, "_sa_block"),
        ("encoder", nn.TransformerEncoderLayer, "_ff_block"),
        ("encoder", nn.TransformerEncoderLayer, "forward"),
        ("decoder", nn.TransformerDecoderLayer, "_mha_block"),
        ("pre-norm-encoder", nn.GELU, "forward"),
        ("gpt2", GPT2MLP, "forward"),
        ("gpt2", GPT2Block, "forward"),
        ("gpt2", GPT2Attention, "forward"),
        ("gpt2", GPT2Attention, "__call__"),
        ("gpt2", Conv1D, "forward"),
        ("gpt2", NewGELUActivation, "forward"),
        ("bert", BertOutput, "forward"),
        ("bert", nn.Linear, "forward"),
        ("bert", nn.Linear, "__call__"),
        ("bert", nn.LayerNorm, "forward"),
        ("bert", nn.Dropout, "forward"),
        ("llama", LlamaRMSNorm, "forward"),
    ],
)
@pytest.mark.parametrize("where", ["stock class", "present class", "instance"])
def test_a_method_patched_later_runs_until_it_is_removed(name, cls, method, where):
    stock, swapped, inputs = twins(name)
    with kernels_run() as before:
        unpatched = main_output(swapped(**inputs))
    with pytest.MonkeyPatch.context() as patch:
        modules = [m for model in (stock, swapped) for m in model.modules() if isinstance(m, cls)]
        if where == "stock class":
            patch.setattr(cls, method, bent(getattr(cls, method)))
        elif where == "present class":
            # The twin's classes are the bases of the swapped ones, so it gets classes of its own.
            for module in modules:
                if module in set(stock.modules()):
                    patch.setattr(module, "__class__", type(cls.__name__, (type(module),), {}))
            for owner, original in {type(m): getattr(cls, method) for m in modules}.items():
                patch.setattr(owner, method, bent(original))
        else:
            for module in modules:
                patch.setitem(vars(module), method, bent(getattr(module, method)))
        assert_matches_float64(swapped, stock, inputs)
    with kernels_run() as after:
        assert torch.equal(main_output(swapped(**inputs)), unpatched)
    assert after == before


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class Configured(nn.Module):
    """Reads its eps from wherever `read` looks."""

    eps = 1e-6

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))
        self.config = SimpleNamespace(eps=1e-6, norm=SimpleNamespace(eps=1e-6))
        self.options = {"eps": 1e-6}
        self.values = [1e-6]

    @property
    def derived(self):
        return 2 * self.config.eps

    def forward(self, x):
        return rms(x, self.read()) * self.weight


def reading(read):
    return type("ConfiguredNorm", (Configured,), {"read": read})()


def from_a_closure():
    eps = 1e-6

    def change(patch, module):
        nonlocal eps
        eps = 0.5

    return (lambda self: eps), change


def setting(owner, name="eps"):
    return lambda patch, module: patch.setattr(owner(module), name, 0.5, raising=False)


def item(owner, key="eps"):
    return lambda patch, module: owner(module).__setitem__(key, 0.5)


def half(self):
    return 0.5


THIS = sys.modules[__name__]
PLACES = {
    "config": (lambda self: self.config.eps, setting(lambda m: m.config)),
    "nested config": (lambda self: self.config.norm.eps, setting(lambda m: m.config.norm)),
    "new config": (
        lambda self: self.config.eps,
        lambda patch, m: setattr(m, "config", SimpleNamespace(eps=0.5)),
    ),
    "class": (lambda self: self.eps, setting(lambda m: Configured)),
    "class, shadowed": (lambda self: self.eps, setting(lambda m: m)),
    "class, by name": (lambda self: Configured.eps, setting(lambda m: Configured)),
    "property": (lambda self: self.derived, setting(lambda m: m.config)),
    "absent": (
        lambda self: getattr(self.config, "tiny", 1e-6),
        setting(lambda m: m.config, "tiny"),
    ),
    "dict": (lambda self: self.options["eps"], item(lambda m: m.options)),
    "absent key": (lambda self: self.options.get("a", 1e-6), item(lambda m: m.options, "a")),
    "list": (lambda self: self.values[0], item(lambda m: m.values, 0)),
    "global": (lambda self: EPS, setting(lambda m: THIS, "EPS")),
    "global dict": (lambda self: SETTINGS["eps"], lambda p, m: p.setitem(SETTINGS, "eps", 0.5)),
    "helper": (lambda self: 1e-6, lambda patch, m: patch.setattr(THIS, "rms", lambda x, _: x / 2)),
    "method": (lambda self: 1e-6, lambda patch, m: setattr(m, "read", MethodType(half, m))),
    "reloaded code": (
        lambda self: 1e-6,
        lambda patch, m: patch.setattr(m.read.__func__, "__code__", half.__code__),
    ),
    "broadcast weight": (
        lambda self: 1e-6,
        lambda patch, m: setattr(m, "weight", nn.Parameter(torch.tensor([3.0]))),
    ),
}


@pytest.mark.parametrize("place", [*PLACES, "closure"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_norm_follows_a_setting_wherever_it_is_kept(monkeypatch, place, compiled):
    read, change = PLACES.get(place) or from_a_closure()
    module, input = reading(read), torch.randn(3, WIDTH)
    stock_forward = type(module).forward
    assert swap(module).swapped
    torch.compiler.reset()
    run = torch.compile(module, backend="eager", fullgraph=True) if compiled else module
    with kernels_run() as kernels:
        before = run(input)
    assert kernels == {"norm": 1}
    change(monkeypatch, module)
    if compiled and place == "method":
        torch.compiler.reset()  # nor would it notice this in a stock module
    expected = stock_forward(module, input)
    assert not torch.allclose(before, expected)
    torch.testing.assert_close(run(input), expected)


def test_one_config_under_two_names():
    module = reading(lambda self: self.config.eps + self.other.eps)
    module.other, input = module.config, torch.randn(3, WIDTH)
    assert swap(module).swapped
    module.other = SimpleNamespace(eps=0.5)
    assert torch.equal(module(input), Configured.forward(module, input))


def test_a_norm_that_reads_a_tensor_from_elsewhere_is_left():
    module = reading(lambda self: self.config.eps)
    module.config.eps = torch.tensor(1e-6)
    assert "not its own" in swap(module).skipped[""]


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "encoder"])
def test_settings_may_become_tensors(name):
    stock, swapped, inputs = twins(name)
    for module in (*stock.modules(), *swapped.modules()):
        for attribute in {"eps", "variance_epsilon"} & vars(module).keys():
            setattr(module, attribute, torch.tensor(0.25))
        if isinstance(module, nn.Dropout):
            module.p, module.training = torch.tensor(1e-12), True
    assert_matches_float64(swapped, stock, inputs)


def test_dropout_takes_a_tensor():
    module = nn.Dropout(torch.tensor(0.25))
    swap(module)
    with kernels_run() as kernels:
        output = module(torch.ones(10_000))
    assert kernels
    assert output.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.02)


def test_an_encoder_layer_follows_its_flag_and_its_activation():
    stock, swapped, inputs = twins("encoder")
    for name, value in (("activation", torch.tanh), ("norm_first", True)):
        for layer in (*stock.layers, *swapped.layers):
            setattr(layer, name, value)
        assert_matches_float64(swapped, stock, inputs)


def test_an_attention_function_is_given_the_module_itself(monkeypatch):
    seen, sdpa = [], AttentionInterface()["sdpa"]

    def recording(module, *args, **kwargs):
        seen.append(module)
        return sdpa(module, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", recording)
    _, swapped, inputs = twins("gpt2")
    with kernels_run() as kernels:
        swapped(**inputs)
    assert kernels["residual_norm"] == 2
    assert seen == [block.attn for block in swapped.transformer.h]


def test_a_layer_that_was_built_fused_keeps_its_kernel(monkeypatch):
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, input: input)
    with kernels_run() as kernels:
        copy.deepcopy(FusedLayerNorm(4))(torch.randn(2, 4))
    assert kernels == {"norm": 1}


def test_a_pickle_is_recognised_against_the_code_that_loads_it(monkeypatch):
    module = norms.Scaled()
    swap(module)
    stored, input = pickle.dumps(module), torch.randn(3, WIDTH)
    monkeypatch.setattr(norms.Scaled, "normed", lambda self, x: rms(x - x.mean(-1, True), 0.5))
    loaded = pickle.loads(stored)
    with kernels_run() as kernels:
        torch.testing.assert_close(loaded(input), norms.Scaled.forward(module, input))
    assert kernels == {"norm": 1}
