"""A swapped model's linear layers on the chosen library, which is forced so that any x86 has it."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

from fusezoo.layers import _redirect, swap
from tests.processors import processor, without_onednn
from tests.swap.models import (
    assert_matches_float64,
    assert_same_results,
    build,
    classes,
    results,
    twins,
)

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs x86")


@pytest.fixture
def products():
    with processor() as calls:
        yield calls


def linear_layers(model):
    return [m for m in model.modules() if type(m).__name__ in ("Linear", "Conv1D")]


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


@pytest.mark.parametrize("name", ["gpt2", "bert", "vit", "t5", "llama"])
def test_every_linear_layer_takes_it_and_keeps_its_class(products, name):
    stock, swapped, inputs = twins(name)
    with torch.no_grad():
        swapped(**inputs)
    assert products["onednn"] == len(linear_layers(stock))
    assert [*map(type, linear_layers(swapped))] == [*map(type, linear_layers(stock))]
    assert_matches_float64(swapped, stock, inputs)
    assert products["onednn"] >= 4 * len(linear_layers(stock))


@pytest.mark.parametrize("name", ["encoder", "pre-norm-encoder"])
def test_torchs_transformer_layers_take_it_in_training(products, name):
    stock, swapped, inputs = twins(name, dropout=0.0)
    assert_matches_float64(swapped.train(), stock.train(), inputs)
    assert products["onednn"] >= 3 * len(linear_layers(stock))


def test_torchs_fast_path_for_inference_stays_open(products):
    class Tagger(nn.Module):
        def __init__(self, encoder):
            super().__init__()
            self.encoder, self.head = encoder, nn.Linear(32, 5)

        def forward(self, **inputs):
            return self.head(self.encoder(**inputs))

    encoder, inputs = build("encoder")
    model = Tagger(encoder).eval()
    with torch.no_grad():
        expected = model(**inputs)  # on which padded positions are zero before the head
        swap(model)
        torch.testing.assert_close(model(**inputs), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_widened_and_as_close_to_float64_as_stock(products, name, autocast):
    stock, swapped, inputs = twins(name)
    if not autocast:
        stock.bfloat16(), swapped.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        found, usual = results(swapped, inputs), results(stock, inputs)
    assert products["widened"] >= 3 * len(linear_layers(stock))
    exact = results(stock.double(), inputs)
    ours, theirs = (sum((run[k] - exact[k]).norm() for k in exact) for run in (found, usual))
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("swaps_first", [False, True])
@pytest.mark.parametrize(("name", "target"), [("gpt2", "c_attn"), ("llama", "all-linear")])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_layers_take_it_also_once_merged(products, name, target, swaps_first):
    peft = pytest.importorskip("peft")
    model, inputs = build(name)
    if swaps_first:
        swap(model)
    targets = target if target == "all-linear" else [target]
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    if not swaps_first:
        swap(model)
    with torch.no_grad():
        adapted = model.eval()(**inputs).logits
        assert products.pop("onednn") == len(
            [m for m in linear_layers(model) if "peft" not in m.__module__]
        )
        merged = model.merge_and_unload()
        torch.testing.assert_close(merged(**inputs).logits, adapted)
    assert products["onednn"] == len(linear_layers(merged))


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_holds_when_transformers_recomputes_a_layer(products, reentrant):
    _, swapped, inputs = twins("llama")
    expected = results(swapped.train(), inputs)
    once = products.pop("onednn")
    swapped.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_results(results(swapped, inputs), expected)
    assert products["onednn"] > once


class Checkpointed(nn.Module):
    def __init__(self, style, reentrant):
        super().__init__()
        self.layers = nn.ModuleList(mlp())
        self.style, self.checkpoint = style, partial(checkpoint, use_reentrant=reentrant)

    def part(self, input):
        return self.layers[2](self.layers[0](input).sin())

    def forward(self, input):
        input = input.clone().requires_grad_()
        if self.style == "layer":
            return self.checkpoint(self.layers[0], self.checkpoint(self.layers[2], input))
        if self.style == "nested":
            return self.checkpoint(lambda x: self.part(self.checkpoint(self.part, x)), input)
        if self.style == "sequential":
            return checkpoint_sequential(list(self.layers), 2, input, **self.checkpoint.keywords)
        return self.checkpoint(self.part, input)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("style", ["method", "layer", "nested", "sequential"])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_may_begin_inside_the_module(products, style, reentrant):
    stock = Checkpointed(style, reentrant)
    swapped = copy.deepcopy(stock)
    swap(swapped)
    assert_matches_float64(swapped, stock, {"input": torch.randn(8, 8)})
    assert reentrant or products["onednn"] > 6


@pytest.mark.parametrize("name", ["zen 5", "haswell", "ice lake"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_enters_no_mode(monkeypatch, name, dtype):
    model = mlp(1024).to(dtype)
    swap(model)
    monkeypatch.setattr(_redirect, "_Redirect", None)
    with processor(name), torch.no_grad():
        assert model(torch.zeros(4, 1, 1024, dtype=dtype)).shape == (4, 1, 1024)


def test_a_batch_may_come_in_a_dict(products):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({"a": nn.Linear(3, 4)})

        def forward(self, batch):
            return self.heads["a"](batch["x"])

    model = Model()
    swap(model)
    model({"x": torch.ones(2, 3)})
    assert products == {"onednn": 1}


@pytest.mark.parametrize("context", [without_onednn, lambda: FlopCounterMode(display=False)])
def test_it_stands_aside(products, context):
    _, swapped, inputs = twins("gpt2")
    with context():
        swapped(**inputs)
    assert not products


def test_the_report_names_the_library_in_one_line_and_undo_gives_the_classes_back():
    model = nn.Sequential(mlp(64), mlp(64).bfloat16(), mlp(8))
    before = classes(model)
    with processor("zen 3"):
        report = swap(model)
        assert str(report).splitlines()[1:] == [
            "Large products of 2 bfloat16 linear layers run on MKL, widened to float32.",
            "Large products of 2 float32 linear layers run on MKL (oneDNN below 128 rows).",
        ]
    with processor("ice lake"):
        assert "2 float32 linear layers run on MKL." in str(report)
    assert report.swapped == swap(model).skipped == {}
    report.undo()
    assert classes(model) == before


def test_it_is_checked_copied_pickled_and_traced(products):
    model, input = mlp(), torch.randn(5, 8)
    expected = model(input)
    assert swap(model, example_inputs=input).check.ran_kernel == {}
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        products.clear()
        torch.testing.assert_close(twin(input), expected)
        assert products == {"onednn": 2}
    for traced in (
        *([torch.jit.script(model)] if hasattr(torch.jit, "script") else []),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (input,)).module(),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
    ):
        torch.testing.assert_close(traced(input), expected)


def test_a_compiled_layer_runs_inside_a_model_that_is_not(products):
    stock = nn.Sequential(mlp(), nn.Linear(8, 8))
    swapped = copy.deepcopy(stock)
    swap(swapped)
    swapped[0].compile(fullgraph=True, backend="aot_eager")
    assert_matches_float64(swapped, stock, {"input": torch.randn(5, 8)})
    assert products["onednn"] >= 3


def test_the_fused_recipe_block_uses_it_and_gives_the_same_gradients(products):
    pytest.importorskip("hydra")
    from fusezoo.recipes.gpt.fused import FusedBlock
    from fusezoo.recipes.gpt.model import GPT, GPTSettings, next_token_loss

    settings = GPTSettings(1, 2, 16, 8, "layer", "rotary", "torch", True, False, 0.0, 0.0)
    fused, exact = GPT(settings, 11, FusedBlock), GPT(settings, 11).double()
    exact.load_state_dict(fused.state_dict())
    windows = torch.randint(11, (3, 9))
    for model in (fused, exact):
        next_token_loss(model, windows).backward()
    assert products["onednn"] >= 4 * 3  # four linear layers: forward, and two gradients
    for found, truth in zip(fused.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(found.grad, truth.grad.float())
