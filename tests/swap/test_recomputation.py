"""A block whose path changes between a forward pass and its recomputation keeps its gradients."""

import functools
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusezoo.layers import _replay
from fusezoo.layers._swap.retype import stock_of
from tests.backends import Backend
from tests.swap.models import WIDTH, assert_same_results, kernels_run, results, twins

BLOCKS = {
    "gpt2": "transformer.h.0",
    "bert": "bert.encoder.layer.0",
    "vit": "vit.layers.0",
    "llama": "model.layers.0.input_layernorm",
    "encoder": "layers.0",
    "pre-norm-encoder": "layers.0",
}


def block_of(name):
    block = twins(name)[1].get_submodule(BLOCKS[name]).train()
    for module in block.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.3
    return block


def gradients(block, reentrant, in_forward, in_backward):
    block.zero_grad()
    torch.manual_seed(1)
    input = torch.randn(2, 7, WIDTH, requires_grad=True)
    with in_forward:
        output = (
            block(input) if reentrant is None else checkpoint(block, input, use_reentrant=reentrant)
        )
    with in_backward:
        output.backward(torch.randn_like(output))
    return {"input": input.grad} | {name: p.grad for name, p in block.named_parameters()}


def hooked(module):
    return module.register_forward_hook(lambda *_: None)


def patched_instance(module):
    return mock.patch.dict(vars(module), forward=functools.partial(module.forward))


def patched_class(module):
    cls = stock_of(module)
    forward = cls.forward
    return mock.patch.object(cls, "forward", lambda *args, **kwargs: forward(*args, **kwargs))


@contextmanager
def later(change, module):
    with change(module):
        yield


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
@pytest.mark.parametrize("change", [hooked, patched_instance, patched_class])
def test_an_observer_comes_or_goes_on_any_module(name, reentrant, change):
    block = block_of(name)
    expected = gradients(block, None, nullcontext(), nullcontext())
    for module in block.modules():
        for order in (1, -1):
            phases = (later(change, module), nullcontext())[::order]
            assert_same_results(gradients(block, reentrant, *phases), expected)


@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
def test_transformers_adds_its_hooks_between_forward_and_backward(reentrant):
    _, model, inputs = twins("gpt2", use_cache=False)
    torch.manual_seed(1)
    expected = results(model.train(), inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    torch.manual_seed(1)
    with kernels_run() as kernels:
        logits = model(**inputs).logits
    model(**inputs, output_hidden_states=True)
    model.zero_grad()
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)))
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_same_results({"output": logits, **found}, expected)
    assert model.transformer.h[0].attn._forward_hooks
    assert kernels["residual_norm"] == 2


@pytest.mark.parametrize("name", ["gpt2", "bert", "pre-norm-encoder"])
def test_the_reference_and_a_compiled_block_draw_the_same_masks(name):
    block = block_of(name)
    expected = gradients(block, None, nullcontext(), nullcontext())
    assert_same_results(
        gradients(block, True, nullcontext(), Backend("reference").in_force()), expected
    )
    torch.compiler.reset()
    block.compile(backend="aot_eager", fullgraph=True)
    eager = later(torch.compiler.set_stance, "force_eager")
    assert_same_results(gradients(block, True, nullcontext(), eager), expected)


def test_nothing_is_kept_once_the_graph_is_gone():
    block = block_of("bert")
    with hooked(block.output.dropout):
        output = checkpoint(block, torch.randn(2, 7, WIDTH), use_reentrant=False)
    assert _replay._refusals
    del output
    assert not _replay._refusals
