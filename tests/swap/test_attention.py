"""Which attention `swap` sends to the kernel, what it leaves, and whose masks it draws."""

import copy
import functools
import json
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from fusezoo.layers import register_swap_rule, swap
from fusezoo.layers._swap.attention import scope
from fusezoo.ops.attention import paths
from tests.swap.models import (
    WIDTH,
    assert_matches_float64,
    assert_same_results,
    build,
    kernels_run,
    results,
    twins,
)

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_SIZES = {"num_hidden_layers": 2, "hidden_size": WIDTH, "intermediate_size": 48, "vocab_size": 50}


def decoder(family, **options):
    config = transformers.AutoConfig.for_model(family, **_SIZES, **GROUPED, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def swapped_copy(stock):
    model = copy.deepcopy(stock)
    return model, swap(model)


def attentions_run(work):
    with kernels_run() as kernels:
        work()
    return kernels.get("attention", 0)


@pytest.mark.parametrize("kind", ["causal", "right-padded", "left-padded", "window", "packed"])
def test_the_masks_of_transformers(kind):
    stock = decoder("mistral", sliding_window=5 if kind == "window" else None, use_cache=False)
    padding = torch.arange(20) < torch.tensor([[20], [13]])
    inputs = {"input_ids": torch.randint(50, (2, 20))} | {
        "right-padded": {"attention_mask": padding},
        "left-padded": {"attention_mask": padding.flip(1)},
        "packed": {"position_ids": (torch.arange(20) % 7).expand(2, -1)},
    }.get(kind, {})
    model, _ = swapped_copy(stock)
    assert attentions_run(lambda: assert_matches_float64(model, stock, inputs)) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_takes_the_kernel_for_the_prompt_and_once_the_cache_is_long(monkeypatch, cache):
    monkeypatch.setitem(scope._LONG_CACHE, 4, 2 * 8 * WIDTH)
    stock = decoder("llama")
    model, _ = swapped_copy(stock)
    options = {
        "input_ids": torch.randint(3, 50, (2, 6)),
        "attention_mask": (torch.arange(6) >= torch.tensor([[0], [2]])).long(),
        "min_new_tokens": 4,
        "max_new_tokens": 4,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    modes = []
    model.model.layers[0].self_attn.o_proj.register_forward_hook(
        lambda _module, _inputs, output: modes.append(torch.overrides.has_torch_function((output,)))
    )
    with kernels_run() as kernels:
        found = model.generate(**options)
    torch.testing.assert_close(found.logits, stock.double().generate(**options).logits)
    assert kernels["attention"] > 2
    assert modes == [True, False, False, True]


def test_several_tokens_after_a_cache():
    stock, tokens = decoder("llama"), torch.randint(50, (2, 9))
    model, _ = swapped_copy(stock)
    cache = transformers.DynamicCache(config=model.config)
    with kernels_run() as kernels:
        parts = [model(part, past_key_values=cache).logits for part in tokens.split(5, 1)]
    torch.testing.assert_close(torch.cat(parts, 1), stock.double()(tokens).logits.float())
    assert kernels["attention"] == 4


def test_the_config_stays_stock_and_eager_attention_can_be_chosen_later(tmp_path):
    stock, model, inputs = twins("llama")
    found, expected = (m(**inputs, output_attentions=True).attentions for m in (model, stock))
    assert found == expected
    for name, each in (("stock", stock), ("swapped", model)):
        each.save_pretrained(tmp_path / name)
        each.set_attn_implementation("eager")
    saved = [json.loads((tmp_path / n / "config.json").read_text()) for n in ("stock", "swapped")]
    assert saved[0] == saved[1]
    found, expected = (m(**inputs, output_attentions=True).attentions for m in (model, stock))
    assert len(found) == 2
    torch.testing.assert_close(found, expected)


def test_a_capped_attention_is_left_and_listed():
    stock = decoder("gemma2")
    model, report = swapped_copy(stock)
    assert "its attention is written out" in report.skipped["model.layers.0.self_attn"]
    inputs = {"input_ids": torch.randint(50, (2, 7))}
    assert attentions_run(lambda: assert_matches_float64(model, stock, inputs)) == 0


def _helper(*operands, **options):
    return functional.scaled_dot_product_attention(*operands, **options)


class _Processor:
    def __call__(self, *operands, **options):
        return _helper(*operands, **options)


class Direct(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.p, self.qkv = p, nn.Linear(WIDTH, 3 * WIDTH)

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return functional.scaled_dot_product_attention(*self.heads(x), None, self.p, True)


class Aliased(Direct):
    def forward(self, x):
        query, key, value = self.heads(x)
        return sdpa(query=query, key=key, value=value, scale=0.3)


class ThroughMethod(Direct):
    @staticmethod
    def attend(heads):
        return _helper(*heads)

    @torch.enable_grad()
    def forward(self, x):
        return self.attend(self.heads(x))


class Inherited(Direct):
    def forward(self, x):
        return super().forward(x).tanh()


class Held(Direct):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(*self.heads(x))


class Overwriting(Held):
    def forward(self, x):
        return self.attend(*self.heads(x)).view(-1).mul_(2)


class Checkpointing(Direct):
    def forward(self, x):
        return self.checkpoint(super().forward, x)


class WrittenOut(Direct):
    def forward(self, x):
        query, key, value = self.heads(x)
        return (query @ key.mT).softmax(-1) @ value


class Router(Direct):
    def forward(self, x):
        return (x @ self.qkv.weight.T).softmax(-1)


@pytest.mark.parametrize(
    "make",
    [
        Direct,
        Aliased,
        ThroughMethod,
        Inherited,
        lambda: Held(functools.partial(sdpa, is_causal=True)),
        lambda: Held(_Processor()),
    ],
)
def test_a_hand_written_call_is_found(make):
    stock, inputs = make(), {"x": torch.randn(2, 7, WIDTH)}
    model, report = swapped_copy(stock)
    assert "attention on the CPU" in report.swapped[""]
    assert attentions_run(lambda: assert_matches_float64(model, stock, inputs)) == 1
    report.undo()
    assert attentions_run(lambda: model(**inputs)) == 0


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: sdpa(q, k, v, dropout_p=1e-12),
        lambda q, k, v: sdpa(q, k, v[..., :5]),
        lambda q, k, v: sdpa(q, k[:1], v[:1]),
        lambda q, k, v: sdpa(q, k[:, :1], v[:, :1]),
        lambda q, k, v: sdpa(q[..., ::2], k[..., ::2], v[..., ::2]),
        lambda q, k, v: sdpa(q, k, v, k[0, 0, :, :1].T),
        lambda q, k, v: sdpa(q, k, v, q.new_zeros(1, 1, 1)),
        lambda q, k, v: sdpa(q[0], k[0], v[0]),
    ],
)
def test_an_output_may_be_viewed_and_overwritten_where_torchs_may(attend):
    stock = Overwriting(attend)
    model, _ = swapped_copy(stock)
    inputs = {"x": torch.randn(2, 260, WIDTH)}
    if not attend(*stock.heads(inputs["x"])).is_contiguous():
        pytest.skip("this torch's own output cannot be viewed")
    assert attentions_run(lambda: assert_matches_float64(model, stock, inputs)) == 1


def test_written_out_attention_is_listed_and_a_router_is_not():
    report = swap(nn.ModuleDict({"attention": WrittenOut(), "router": Router()}))
    assert list(report.skipped) == ["attention"]
    assert not report.swapped


def test_a_class_can_be_opted_out_and_blocks_false_leaves_attention():
    with register_swap_rule(Direct, None):
        assert swap(Direct()).skipped == {"": "a registered rule leaves it alone"}
    assert not swap(Direct(), blocks=False).swapped


class Multihead(nn.Module):
    def __init__(self, call, **options):
        super().__init__()
        self.call, self.attention = call, nn.MultiheadAttention(WIDTH, 2, **options)

    def forward(self, x):
        memory = x[..., : self.attention.kdim].cos() if self.attention.kdim != WIDTH else x
        call = {
            name: value.to(x.dtype)
            if torch.is_tensor(value) and value.is_floating_point()
            else value
            for name, value in self.call.items()
        }
        return self.attention(x, memory, memory, **{"need_weights": False} | call)[0]


_FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("call", "options", "count"),
    [
        ({}, {}, 1),
        ({"attn_mask": _FUTURE, "is_causal": True}, {"batch_first": True}, 1),
        ({"attn_mask": _FUTURE, "key_padding_mask": _FUTURE.flip(0)}, {"bias": False}, 1),
        ({"attn_mask": torch.arange(250.0).view(10, 5, 5).sin()}, {"kdim": 8, "vdim": 8}, 1),
        ({}, {"add_bias_kv": True, "add_zero_attn": True}, 1),
        ({"need_weights": True}, {}, 0),
    ],
)
def test_multihead_attention(call, options, count):
    stock, inputs = Multihead(call, **options), {"x": torch.randn(5, 5, WIDTH)}
    model, _ = swapped_copy(stock)
    assert attentions_run(lambda: assert_matches_float64(model, stock, inputs)) == count


def test_multihead_inference_keeps_torchs_single_op():
    model, _ = swapped_copy(Multihead({}, batch_first=True).eval())
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(torch.randn(2, 5, WIDTH))
    assert "aten::_native_multi_head_attention" in {event.name for event in profile.events()}


def test_multihead_attention_runs_a_function_that_was_patched_in(monkeypatch):
    model, _ = swapped_copy(Multihead({}))
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda q, *_: 0 * q)
    assert not model(torch.randn(2, 5, WIDTH)).any()


def test_torchs_transformer():
    stock = nn.Transformer(WIDTH, 2, 1, 1, 48, dropout=0.0, batch_first=True)
    inputs = {name: torch.randn(5, 5, WIDTH) for name in ("src", "tgt")}
    inputs |= {"tgt_mask": _FUTURE, "memory_key_padding_mask": _FUTURE}
    model, _ = swapped_copy(stock)
    assert attentions_run(lambda: assert_matches_float64(model, stock, inputs)) == 3


@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("outer", [None, False, True])
def test_gradients_belong_to_the_masks_of_the_forward_pass(outer, inner):
    def through(reentrant):
        if reentrant is None:
            return lambda function, x: function(x)
        return functools.partial(checkpoint, use_reentrant=reentrant)

    model, x = Checkpointing(0.5).double(), torch.randn(2, 7, WIDTH).double().requires_grad_()
    model.checkpoint = through(inner)
    swap(model)
    with kernels_run() as kernels:
        output = through(outer)(model, x)
    assert ("attention" in kernels) == (inner is not True)
    output.square().sum().div(2).backward()
    # The output is linear in the values, and so in the last third of the projection.
    along_values = sum((p * p.grad)[2 * WIDTH :].sum() for p in model.parameters())
    torch.testing.assert_close(along_values, output.square().sum())


def _seeded(model, inputs):
    torch.manual_seed(1)
    return results(model, inputs)


def _dropping(name):
    """Models whose only dropout is a number in their attention."""
    if name == "llama":
        model, inputs = build(name, attention_dropout=0.5)
        return model.train(), inputs
    model = Direct(0.5) if name == "direct" else Multihead({}, dropout=0.5)
    return model, {"x": torch.randn(2, 7, WIDTH)}


dropping = pytest.mark.parametrize("name", ["llama", "direct", "multihead"])


@dropping
def test_the_check_compares_with_torchs_masks_and_then_ours_are_drawn(name):
    model, inputs = _dropping(name)
    assert swap(model, example_inputs=inputs).check.gradient_error < 1e-4
    with register_swap_rule(nn.Dropout, None):
        assert attentions_run(lambda: pickle.loads(pickle.dumps(model))(**inputs)) > 0


@dropping
def test_opting_dropout_out_keeps_torchs_masks_also_in_a_pickle(name):
    stock, inputs = _dropping(name)
    with register_swap_rule(nn.Dropout, None):
        model, report = swapped_copy(stock)
    assert any("with dropout it stays torch's" in text for text in report.swapped.values())
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same_results(_seeded(each, inputs), _seeded(stock, inputs))
        if name != "direct":
            assert attentions_run(functools.partial(each.eval(), **inputs)) > 0
        each.train()


@pytest.mark.parametrize("name", ["direct", "multihead"])
def test_a_compiled_model_has_one_graph_and_the_same_masks(name):
    model, inputs = _dropping(name)
    swap(model)
    expected = _seeded(model, inputs)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    assert attentions_run(lambda: assert_same_results(_seeded(model, inputs), expected)) > 0


def test_matrix_instructions_leave_a_swapped_model_to_torch_under_autocast():
    model, _ = swapped_copy(Multihead({"attn_mask": torch.zeros(128, 128)}))
    lengths = paths.lengths_left_to_torch({"amx_bf16": True}, ("avx512",))
    run = functools.partial(model, torch.randn(128, 1, WIDTH))
    with mock.patch.dict(paths.LEFT_TO_TORCH, lengths, clear=True):
        assert attentions_run(run) == 1
        with torch.autocast("cpu"):
            assert attentions_run(run) == 0
