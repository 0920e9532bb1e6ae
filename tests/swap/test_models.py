import copy

import pytest
import torch

from fusezoo.layers._swap import swap
from tests.swap.models import (
    NAMES,
    assert_matches_float64,
    build,
    kernels_run,
    main_output,
    results,
    twins,
)

# Forward kernels of the two-layer models in eval mode. The rotation's also runs in backward.
KERNELS = {
    "gpt2": {"norm": 3, "residual_norm": 2, "bias_gelu": 2},
    "bert": {"norm": 2, "residual_norm": 4, "bias_gelu": 3},
    "roberta": {"norm": 2, "residual_norm": 4, "bias_gelu": 2},
    "vit": {"norm": 3, "residual_norm": 2, "bias_gelu": 2},
    "t5": {"norm": 12},
    "llama": {"norm": 3, "residual_norm": 2, "gate": 2, "rotary": 8},
    "gemma": {"norm": 3, "residual_norm": 2, "gate": 2, "rotary": 8},
    "encoder": {"residual_norm": 4, "bias_gelu": 2},
    "pre-norm-encoder": {"norm": 2, "residual_norm": 2, "bias_gelu": 2},
    "decoder": {"residual_norm": 6},
}


@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_gradients_match_float64(name):
    stock, inputs = build(name)
    swapped = copy.deepcopy(stock)
    assert len(swap(swapped).skipped) == (name == "roberta")
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock, inputs)
    assert kernels.pop("attention") == {"t5": 6, "decoder": 4}.get(name, 2)
    assert kernels == KERNELS[name]


@pytest.mark.parametrize("name", ["gpt2", "llama", "encoder"])
def test_on_every_backend(backend, name):
    stock, swapped, inputs = twins(name)
    assert_matches_float64(swapped.to(backend.device), stock, inputs)


@pytest.mark.parametrize("name", ["gpt2", "bert", "encoder"])
def test_without_blocks_only_layers_are_swapped(name):
    stock, inputs = build(name)
    swapped = copy.deepcopy(stock)
    report = swap(swapped, blocks=False)
    assert not any(list(swapped.get_submodule(path).children()) for path in report.swapped)
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock, inputs)
    assert "residual_norm" not in kernels


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_half_precision_is_as_accurate_as_stock(name, autocast):
    stock, swapped, inputs = twins(name)
    if not autocast:
        stock.bfloat16(), swapped.bfloat16()
        inputs = {k: v.bfloat16() if v.is_floating_point() else v for k, v in inputs.items()}
    exact = results(copy.deepcopy(stock).double(), inputs)

    def error(model):
        found = results(model, inputs)
        return sum((found[key] - exact[key]).square().sum() for key in exact).sqrt()

    with torch.autocast("cpu", enabled=autocast):
        assert main_output(swapped(**inputs)).dtype == main_output(stock(**inputs)).dtype
        assert error(swapped) < 1.5 * error(stock)


@pytest.mark.parametrize("name", ["gpt2", "bert", "encoder", "pre-norm-encoder"])
def test_each_dropout_acts_where_it_did(name):
    """At p = 1 a mask is no longer random, so it can be compared."""
    stock, swapped, inputs = twins(name)
    for path, module in stock.named_modules():
        if isinstance(module, torch.nn.Dropout):
            pair = module, swapped.get_submodule(path)
            for dropout in pair:
                dropout.p, dropout.training = 1.0, True
            torch.testing.assert_close(*(main_output(m(**inputs)) for m in (swapped, stock)))
            for dropout in pair:
                dropout.eval()


@pytest.mark.parametrize("mask", ["causal", "right-padded", "left-padded", "additive"])
def test_gpt2_attention_with_fused_dropout(mask):
    """A p too small to drop anything takes the path, and leaves it comparable."""
    options = {"attn_pdrop": 1e-12, "resid_pdrop": 0, "embd_pdrop": 0}
    stock, swapped, inputs = twins("gpt2", scale_attn_by_inverse_layer_idx=True, **options)
    padding = inputs.pop("attention_mask")
    if mask != "causal":
        masks = {"right-padded": padding, "left-padded": padding.flip(1)}
        inputs["attention_mask"] = masks.get(mask, torch.randn(2, 1, 7, 7))
    with kernels_run() as kernels:
        assert_matches_float64(swapped.train(), stock.train(), inputs)
    assert kernels["attention"] == 2


def test_gpt2_attention_drops_its_weights():
    stock, swapped, inputs = twins("gpt2", attn_pdrop=1.0, resid_pdrop=0, embd_pdrop=0)
    torch.testing.assert_close(swapped.train()(**inputs).logits, stock.train()(**inputs).logits)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_the_same_masks(name, reentrant):
    _, model, inputs = twins(name, use_cache=False)
    torch.manual_seed(1)
    with kernels_run() as once:
        expected = results(model.train(), inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    with kernels_run() as twice:
        torch.testing.assert_close(results(model, inputs), expected)
    assert twice["residual_norm"] == 2 * once["residual_norm"]


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_cross_attention(name):
    stock, swapped, inputs = twins(name, add_cross_attention=True, is_decoder=True)
    assert_matches_float64(
        swapped, stock, inputs | {"encoder_hidden_states": torch.randn(2, 3, 32)}
    )


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_hidden_states_and_attentions_are_still_recorded(name):
    stock, swapped, inputs = twins(name, attn_implementation="eager")
    actual, expected = (
        model(**inputs, output_hidden_states=True, output_attentions=True)
        for model in (swapped, stock)
    )
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states)
    torch.testing.assert_close(actual.attentions, expected.attentions)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("hooked", [False, True], ids=["fast-path", "nested-input"])
def test_torch_encoder_inference_with_a_padding_mask(hooked):
    stock, swapped, inputs = twins("encoder")
    if hooked:  # which turns the layer's fast path off, but not the encoder's nested tensors
        for layer in (*stock.layers, *swapped.layers):
            layer.linear1.register_forward_hook(lambda *_: None)
    with torch.no_grad():
        torch.testing.assert_close(swapped(**inputs), stock(**inputs))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    "options", [{"activation": "relu"}, {"bias": False}, {"batch_first": False}], ids=str
)
def test_torch_encoder_variants(options):
    stock, swapped, _ = twins("encoder", **options)
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert_matches_float64(swapped, stock, {"src": torch.randn(5, 5, 32), "mask": mask})
