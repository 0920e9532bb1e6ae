"""The gradient of a language model's embedding, alone and tied to its output layer."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fusezoo.layers import swap
from fusezoo.layers._swap import embeddings
from fusezoo.ops._embedding import embedding
from tests.swap.models import assert_same_results, build


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(embeddings, "_FEWEST_WEIGHTS", 1)


class Model(nn.Module):
    def __init__(self, run=lambda function, input: function(input), **options):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 4, **options), nn.Linear(4, 11, bias=False)
        self.head.weight, self.run = self.embed.weight, run

    def forward(self, tokens):
        hidden = self.run(self.embed, tokens)
        hidden *= 2
        logits = self.head(hidden.sin())
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()), logits


def pair(stock):
    swapped = copy.deepcopy(stock)
    swap(swapped, loss=True)
    return swapped, stock.double()


def gradients(model, loss):
    loss.backward()
    return {name: p.grad.double() for name, p in model.named_parameters() if p.grad is not None}


def ops_of(run):
    with torch.profiler.profile(record_shapes=True) as profiler:
        result = run()
    return result, [(event.name, event.input_shapes[:1]) for event in profiler.events()]


@given(
    shape=st.lists(st.integers(0, 6), max_size=3),
    padding=st.none() | st.integers(0, 4),
    used=st.sampled_from([(0,), (1,), (0, 1)]),
    integer=st.sampled_from([torch.int32, torch.int64]),
    create_graph=st.booleans(),
)
def test_any_tokens_and_either_output(shape, padding, used, integer, create_graph):
    tokens, weight = torch.randint(5, shape, dtype=integer), torch.randn(5, 3, requires_grad=True)
    wide = weight.detach().double().requires_grad_()
    exact = functional.embedding(tokens, wide, padding), wide
    found = [
        torch.autograd.grad(sum(both[i].sin().sum() for i in used), leaf, None, True, create_graph)
        for both, leaf in ((embedding(tokens, weight, padding), weight), (exact, wide))
    ]
    torch.testing.assert_close(*found, check_dtype=False, rtol=1e-5, atol=1e-4)


def test_a_frequent_token_is_summed_in_float32():
    weight = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    embedding(torch.zeros(1000, dtype=torch.long), weight, None)[0].sum().backward()
    assert weight.grad.tolist() == [[1000] * 3, [0] * 3]  # torch's stops at 256


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama"])
def test_a_tied_model_fills_no_table_with_zeros_and_adds_none(name):
    stock, inputs = build(name)
    swapped, exact = pair(stock)
    found, ops = ops_of(lambda: gradients(swapped, swapped(**inputs).loss))
    assert_same_results(found, gradients(exact, exact(**inputs).loss))
    table = [list(stock.get_input_embeddings().weight.shape)]
    # Llama is not tied, and T5 looks its table up twice.
    assert ops.count(("aten::zero_", table)) == (name in ("llama", "t5"))
    assert name == "t5" or not {"aten::add", "aten::add_"} & {o for o, s in ops if s == table}
    assert "aten::embedding_dense_backward" not in dict(ops)


@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": 3},
        {"scale_grad_by_freq": True},
        {"sparse": True},
        {"max_norm": 1.0},
        {"run": lambda function, input: function(input).detach()},
        {"run": lambda function, input: checkpoint(function, input, use_reentrant=False)},
    ],
)
def test_options_and_logits_that_are_also_read(options):
    tokens, found = torch.randint(11, (3, 9)), []
    for model in pair(Model(**options)):
        loss, logits = model(tokens)
        logits.square().mean().backward(retain_graph=True)
        loss.backward(retain_graph=True)
        found.append(gradients(model, loss))
    assert_same_results(*found)


def test_second_derivatives_and_batched_gradients():
    tokens, found = torch.randint(11, (3, 9)), []
    for model in pair(Model()):
        loss, weight = model(tokens)[0], model.embed.weight
        scales = torch.tensor([1, 3], dtype=loss.dtype)
        (batched,) = torch.autograd.grad(loss, weight, scales, True, is_grads_batched=True)
        (first,) = torch.autograd.grad(loss, weight, create_graph=True)
        found.append(gradients(model, first.square().sum()) | {"batched": batched.double()})
    assert_same_results(*found)


def test_a_token_out_of_range_is_torchs_error():
    with pytest.raises(IndexError, match="index out of range"):
        pair(Model())[0](torch.tensor([[11]]))
