"""Gates, rotations and residual RMS norms in transformers' decoders."""

import copy
import pickle
from types import MethodType

import pytest
import torch

from fusezoo.layers import swap
from tests.swap.models import (
    FAMILY,
    assert_matches_float64,
    assert_same_results,
    build,
    kernels_run,
    results,
    twins,
)


def fused(kernels):
    """The rotation's kernel runs for queries and for keys, and in backward too."""
    return tuple(kernels.get(name, 0) for name in ("gate", "rotary", "residual_norm"))


def expected_of(name):
    return {"gated-t5": (4, 0, 0), "olmo2": (2, 8, 0)}.get(name, (2, 8, 2))


@pytest.mark.parametrize("name", FAMILY)
def test_each_model_is_fused_and_right(name):
    stock, inputs = build(name)
    swapped = copy.deepcopy(stock)
    swap(swapped)
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock, inputs)  # and the stock twin runs no kernel
    assert fused(kernels) == expected_of(name)


@pytest.mark.parametrize("name", ["llama", "phi3", "olmo2", "gated-t5"])
def test_generation_with_a_cache_and_left_padding(name):
    stock, swapped, inputs = twins(name)
    prompt = {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"].flip(1)}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with kernels_run() as kernels:
        found = swapped.generate(**prompt, **options)
    expected = stock.double().generate(**prompt, **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-5)
    assert kernels.get("rotary", 0) == 2 * expected_of(name)[1]


def test_each_sequence_keeps_its_positions():
    stock, swapped, inputs = twins("llama")
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6], [3, 5, 7, 9, 11, 13, 30]])
    assert_matches_float64(swapped, stock, inputs | {"position_ids": positions})


@pytest.mark.parametrize("name", ["llama", "phi3", "gated-t5"])
@pytest.mark.parametrize("swaps_first", [False, True])
def test_lora_leaves_gates_and_rotation_fused(name, swaps_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    stock, inputs = build(name)
    swapped = copy.deepcopy(stock)
    if swaps_first:
        swap(swapped)
    stock, swapped = adapted(stock), adapted(swapped)
    if not swaps_first:
        swap(swapped)
    with kernels_run() as kernels:
        assert_matches_float64(swapped.double(), stock, inputs)
    assert fused(kernels) == expected_of(name)


@pytest.mark.parametrize(("name", "checkpointed"), [("phi3", True), ("gated-t5", False)])
def test_full_graph_compilation(name, checkpointed):
    stock, swapped, inputs = twins(name, num_hidden_layers=1, use_cache=False, dropout_rate=0)
    if checkpointed:
        swapped.gradient_checkpointing_enable({"use_reentrant": False})
        swapped.disable_input_require_grads()
    torch.compiler.reset()
    swapped.train().compile(fullgraph=True, backend="aot_eager")
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock, inputs)
    assert [count > 0 for count in fused(kernels)] == [count > 0 for count in expected_of(name)]


@pytest.mark.parametrize("name", ["phi3", "gated-t5"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_masks(name, reentrant):
    _, model, inputs = twins(name, use_cache=False, resid_pdrop=0.2)
    torch.manual_seed(1)
    expected = results(model.train(), inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_same_results(results(model, inputs), expected)


def test_a_pickle_opens_fused():
    stock, swapped, inputs = twins("llama")
    opened = pickle.loads(pickle.dumps(swapped))
    with kernels_run() as kernels:
        assert_matches_float64(opened, stock, inputs)
    assert fused(kernels) == expected_of("llama")


def test_a_kernel_from_the_hub_keeps_its_place():
    stock, swapped, inputs = twins("llama")
    if not hasattr(stock.model.layers[0].self_attn, "_kernel_funcs"):
        pytest.skip("needs the kernels library")
    for model in (stock, swapped):
        (wrapper,) = model.model.layers[0].self_attn._kernel_funcs.values()
        wrapper.forward = MethodType(lambda _, q, k, *tables: (q, -k), wrapper)
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock, inputs)
    assert kernels["rotary"] == 4
