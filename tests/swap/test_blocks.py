"""Blocks skip their children's `__call__`, and must stop doing so whenever that would show."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers import DynamicCache
from transformers.models.bert.modeling_bert import BertOutput
from transformers.models.gpt2 import modeling_gpt2

from fusezoo.layers._swap import swap
from tests.swap.models import (
    assert_matches_float64,
    build,
    kernels_run,
    main_output,
    twins,
    wrap,
)

MODELS = ["gpt2", "bert", "encoder", "pre-norm-encoder"]
LINEARS = [
    ("gpt2", "transformer.h.0.attn.c_proj"),
    ("gpt2", "transformer.h.0.mlp.c_fc"),
    ("bert", "bert.encoder.layer.0.output.dense"),
    ("bert", "bert.encoder.layer.0.intermediate.dense"),
    ("encoder", "layers.0.linear1"),
    ("encoder", "layers.0.linear2"),
]


def tensors_seen(model, inputs, path, register):
    seen = []

    def hook(module, *values):
        for value in values:
            items = value if isinstance(value, tuple) else [value]
            seen.extend(item.detach() for item in items if isinstance(item, torch.Tensor))

    with getattr(model.get_submodule(path), register)(hook):
        output = main_output(model(**inputs))
        output.backward(torch.ones_like(output).cumsum(-1) / 50)
    return seen


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "register",
    ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"],
)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_hook_added_later_to_any_inner_module_sees_what_it_would_have(name, register):
    stock, swapped, inputs = twins(name)
    paths = [path for path, _ in stock.named_modules() if ".0." in path]
    for path in paths:
        actual, expected = (tensors_seen(m, inputs, path, register) for m in (swapped, stock))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=path)
    with kernels_run() as kernels:
        swapped(**inputs)
    assert kernels["residual_norm"] >= 2


@pytest.mark.parametrize("name", MODELS)
def test_global_hooks_see_every_module(name):
    stock, swapped, inputs = twins(name)

    def called(model):
        names = {module: path for path, module in model.named_modules()}
        seen = []
        with nn.modules.module.register_module_forward_hook(
            lambda m, *_: seen.append(names.get(m))
        ):
            model(**inputs)
        return seen

    assert called(swapped) == called(stock)


def subclass(model, path):
    linear = model.get_submodule(path)
    base = type(linear)
    members = {"forward": lambda self, input: 2 * base.forward(self, input)}
    linear.__class__ = type(base.__name__, (base,), members)


def rebind_forward(model, path):
    linear = model.get_submodule(path)
    forward = linear.forward
    linear.forward = lambda input: 2 * forward(input)


def parametrize(model, path):
    parametrizations.weight_norm(model.get_submodule(path))


def prune_bias(model, path):
    prune.l1_unstructured(model.get_submodule(path), "bias", 0.5)


@pytest.mark.parametrize(("name", "path"), LINEARS)
@pytest.mark.parametrize("alter", [wrap, subclass, rebind_forward, parametrize, prune_bias])
def test_a_linear_layer_altered_later_is_respected(name, path, alter):
    stock, swapped, inputs = twins(name)
    alter(stock, path)
    alter(swapped, path)
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock, inputs)
    assert kernels["residual_norm"] >= 2


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantize)")
def test_dynamic_quantisation_afterwards():
    stock, swapped, inputs = twins("bert")
    actual, expected = (
        torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(**inputs).logits
        for model in (swapped, stock)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("gpt2", "transformer.h.0.ln_2"),
        ("gpt2", "transformer.h.0.mlp.act"),
        ("gpt2", "transformer.h.0.attn.resid_dropout"),
        ("bert", "bert.encoder.layer.0.output.LayerNorm"),
        ("bert", "bert.encoder.layer.0.output.dropout"),
        ("pre-norm-encoder", "layers.0.activation"),
    ],
)
def test_a_child_replaced_later_is_respected(name, path):
    stock, swapped, inputs = twins(name)
    stock.set_submodule(path, nn.Tanh())
    swapped.set_submodule(path, nn.Tanh())
    assert_matches_float64(swapped, stock, inputs)


def test_a_residual_that_broadcasts():
    stock, swapped, _ = twins("bert")
    inputs = {"hidden": torch.randn(2, 3, 48), "residual": torch.randn(32)}
    actual, expected = (m.bert.encoder.layer[0].output(*inputs.values()) for m in (swapped, stock))
    torch.testing.assert_close(actual, expected)


def test_a_residual_that_is_left_out(monkeypatch):
    def forward(self, hidden_states, input_tensor):
        output = self.dropout(self.dense(hidden_states))
        return output if input_tensor is None else self.LayerNorm(output + input_tensor)

    monkeypatch.setattr(BertOutput, "forward", forward)
    stock, swapped, _ = twins("bert")
    hidden = torch.randn(2, 3, 48)
    assert torch.equal(*(m.bert.encoder.layer[0].output(hidden, None) for m in (swapped, stock)))


def pre_norm(self, hidden_states, input_tensor):
    return self.dropout(self.dense(hidden_states)) + self.LayerNorm(input_tensor)


def scaled_residual(self, hidden_states, input_tensor):
    return self.LayerNorm(self.dropout(self.dense(hidden_states)) + 2 * input_tensor)


def dropout_after_the_sum(self, hidden_states, input_tensor):
    return self.LayerNorm(self.dropout(self.dense(hidden_states) + input_tensor))


def reads_a_flag(self, hidden_states, input_tensor):
    total = self.dropout(self.dense(hidden_states)) + input_tensor
    return total if getattr(self, "raw", False) else self.LayerNorm(total)


@pytest.mark.parametrize(
    "forward", [pre_norm, scaled_residual, dropout_after_the_sum, reads_a_flag]
)
def test_another_version_of_a_bert_block_is_left_alone(monkeypatch, forward):
    monkeypatch.setattr(BertOutput, "forward", forward)
    model, _ = build("bert")
    report = swap(model)
    assert "unrecognised version" in report.skipped["bert.encoder.layer.0.output"]
    assert type(model.bert.encoder.layer[0].output) is BertOutput
    assert "bert.encoder.layer.0.output.LayerNorm" in report.swapped


def parallel_block(
    self,
    hidden_states,
    cache=None,
    attention_mask=None,
    encoder_hidden_states=None,
    encoder_attention_mask=None,
    use_cache=False,
    **kwargs,
):
    normed = self.ln_1(hidden_states)
    attended, _ = self.attn(normed, cache=cache, attention_mask=attention_mask, use_cache=use_cache)
    return hidden_states + attended + self.mlp(self.ln_2(hidden_states))


def older_block(self, hidden_states, layer_past=None):
    return (hidden_states,)


def gated_attention(self, hidden_states, **kwargs):
    return self.resid_dropout(self.c_proj(hidden_states)).tanh(), None


@pytest.mark.parametrize(
    ("cls", "forward", "reason"),
    [
        (modeling_gpt2.GPT2Block, parallel_block, "in another way"),
        (modeling_gpt2.GPT2Block, older_block, "in another way"),
        (modeling_gpt2.GPT2Attention, gated_attention, "in another way"),
    ],
)
def test_another_version_of_a_gpt2_block_is_left_alone(monkeypatch, cls, forward, reason):
    monkeypatch.setattr(cls, "forward", forward)
    assert reason in swap(build("gpt2")[0]).skipped["transformer.h.0"]


def block_with_the_older_cache_name(
    self,
    hidden_states,
    past_key_values=None,
    attention_mask=None,
    encoder_hidden_states=None,
    encoder_attention_mask=None,
    use_cache=False,
    **kwargs,
):
    attended, _ = self.attn(
        self.ln_1(hidden_states),
        past_key_values=past_key_values,
        attention_mask=attention_mask,
        use_cache=use_cache,
        **kwargs,
    )
    total = hidden_states + attended
    return total + self.mlp(self.ln_2(total))


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("older", [False, True])
def test_a_gpt2_block_hands_on_its_cache_under_either_name(monkeypatch, older):
    if older:
        monkeypatch.setattr(modeling_gpt2.GPT2Block, "forward", block_with_the_older_cache_name)
    stock, swapped, inputs = twins("gpt2")
    tokens = inputs["input_ids"]
    cache = DynamicCache()
    with kernels_run() as kernels:
        swapped(tokens[:, :-1], cache, use_cache=True)
        last = swapped(tokens[:, -1:], cache, use_cache=True).logits
    assert kernels["residual_norm"] == 4
    expected = stock.double()(tokens).logits[:, -1:]
    torch.testing.assert_close(last.double(), expected, rtol=1e-4, atol=1e-4)


def test_a_gpt2_block_refuses_an_argument_given_twice():
    block, hidden = twins("gpt2")[1].transformer.h[0], torch.randn(2, 3, 32)
    with pytest.raises(TypeError, match="multiple values"):
        block(hidden, hidden_states=hidden)


def test_another_version_of_the_torch_layer_is_left_alone(monkeypatch):
    monkeypatch.setattr(nn.TransformerEncoderLayer, "_ff_block", lambda self, x: self.dropout2(x))
    assert "unrecognised version" in swap(build("encoder")[0]).skipped["layers.0"]


def test_a_subclass_that_overrides_part_of_the_torch_layer_is_left_alone():
    class Gated(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) * x

    assert swap(Gated(8, 2, 16)).skipped == {"": "it overrides _ff_block"}


def test_a_block_whose_linear_was_wrapped_earlier_is_still_joined():
    model, inputs = build("bert")
    wrap(model, "bert.encoder.layer.0.output.dense")
    stock = copy.deepcopy(model)
    assert "bert.encoder.layer.0.output" in swap(model).swapped
    assert_matches_float64(model, stock, inputs)
