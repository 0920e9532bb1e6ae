"""`swap(loss=True)`: the loss is fused, and the logits are there for whoever wants them."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fusezoo import ops
from fusezoo.layers import SwapError, swap
from tests.swap.losses import (
    COMPUTED,
    FUSED,
    TOKENS,
    Tiny,
    V,
    agree,
    both,
    flat_loss,
    fused,
    outcome,
    tiny_twins,
)
from tests.swap.models import (
    assert_same_results,
    build,
    classes,
    kernels_run,
    without_kernels,
    wrap,
)


@pytest.mark.parametrize("name", ["gpt2", "bert", "roberta", "t5", "llama", "gemma"])
@pytest.mark.parametrize("first", [False, True], ids=["", "after a plain swap"])
def test_language_models_match_float64(name, first):
    stock, inputs = build(name)
    inputs["labels"] = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)
    swapped = copy.deepcopy(stock)
    if first:
        assert "loss=True" in str(swap(swapped))
        assert type(swapped(**inputs).logits) is torch.Tensor
    before = classes(swapped)
    report = swap(swapped, loss=True)
    head = swapped.get_output_embeddings()
    assert type(head) is nn.Linear
    assert next(n for n, m in swapped.named_modules() if m is head) in report.swapped[""]
    with fused():
        output = swapped(**inputs)
        found = outcome(swapped, output.loss)
    exact = stock.double()(**inputs)
    assert_same_results(found, outcome(stock, exact.loss))
    torch.testing.assert_close(output.logits, exact.logits.float())
    report.undo()
    assert classes(swapped) == before


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
def test_logits_stay_deferred_on_their_way_to_the_loss(name, inside):
    finish = FUSED[name]
    stock, swapped = tiny_twins(*[finish] * inside)

    def step(model):
        return model(TOKENS, TOKENS) if inside else finish(model(TOKENS), TOKENS)

    expected = outcome(stock, step(stock))
    with fused():
        assert_same_results(outcome(swapped, step(swapped)), expected, 1e-11)


@pytest.mark.parametrize("name", COMPUTED)
@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_any_other_use_gets_the_logits_and_their_gradient(name, inside):
    if name == "script" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    finish = COMPUTED[name]
    stock, swapped = tiny_twins(*[finish] * inside)
    agree(stock, swapped, lambda m: m(TOKENS, TOKENS) if inside else finish(m(TOKENS), TOKENS))


def test_random_chains_of_uses_match_stock():
    hypothesis = pytest.importorskip("hypothesis")
    moves = [
        lambda x: x * 1.5,
        lambda x: x / -2,
        torch.tanh,
        lambda x: x[None],
        lambda x: x[..., None, :],
        lambda x: x[:1] if x.dim() > 1 else x,
        lambda x: x[[0, 0]],
        lambda x: x.reshape(-1, V),
        lambda x: x.transpose(0, -1).transpose(0, -1),
        lambda x: x.contiguous(),
        lambda x: x.clone().add_(1),
        lambda x: x.to(torch.float64),
    ]
    stock, swapped = tiny_twins()

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(hypothesis.strategies.lists(hypothesis.strategies.sampled_from(moves)))
    def holds(chain):
        def step(model):
            logits = model(TOKENS)
            for move in chain[:6]:
                logits = move(logits)
            return flat_loss(logits, torch.arange(logits.numel() // V) % V)

        agree(stock, swapped, step)

    holds()


def _saved(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "tolist": lambda x: torch.tensor(x.tolist(), dtype=torch.float64),
    "numpy": lambda x: torch.from_numpy(np.asarray(x.detach())),
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float32).double(),
    "copy_": lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x),
    "iteration": lambda x: torch.stack(list(x)),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": _saved,
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_ways_to_read_them_after_the_backward_pass(name):
    stock, swapped = tiny_twins(both)
    (loss, logits), expected = swapped(TOKENS, TOKENS), stock(TOKENS, TOKENS)[1]
    loss.backward()
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((2, 6, V), torch.float64, True)
    torch.testing.assert_close(READS[name](logits), READS[name](expected))


CHANGES = {
    "fused step": lambda m: torch.optim.AdamW(m.parameters(), fused=True).step(),
    "one number of data": lambda m: m.head.weight.data[5, 3].add_(1e-9),
    "cast": lambda m: m.float(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_logits_that_are_read_after_the_weight_changed_say_so(name):
    stock, swapped = tiny_twins(both)
    (loss, late), early = swapped(TOKENS, TOKENS), swapped(TOKENS, TOKENS)[1]
    loss.backward()
    early.argmax()
    CHANGES[name](swapped)
    for use in (torch.argmax, lambda logits: flat_loss(logits, TOKENS)):
        with pytest.raises(RuntimeError, match="weight has changed since the forward pass"):
            use(late)
    torch.testing.assert_close(early, stock(TOKENS, TOKENS)[1])


def test_a_later_change_to_the_input_or_the_bias_does_not_reach_them():
    model, hidden = nn.Sequential(nn.Linear(4, V)), torch.randn(3, 4)
    expected = model(hidden)
    swap(model, loss=True)
    logits = model(hidden)
    hidden.zero_(), model[0].bias.data.zero_()
    assert type(logits) is not torch.Tensor
    assert torch.equal(logits, expected)


def test_autocast_and_grad_mode_are_those_of_the_call():
    stock, swapped = (model.float() for model in tiny_twins(both))
    with torch.autocast("cpu"):
        with fused():
            loss, narrow = swapped(TOKENS, TOKENS)
        expected = stock(TOKENS, TOKENS)
    assert (loss.dtype, narrow.dtype) == (torch.float32, torch.bfloat16)
    assert torch.equal(narrow, expected[1])
    wide = swapped(TOKENS, TOKENS)[1]
    with torch.autocast("cpu"):
        wide.argmax()
    assert torch.equal(wide, stock(TOKENS, TOKENS)[1])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), fused():
            _, logits = swapped(TOKENS, TOKENS)
        assert not (logits + 1).requires_grad
        assert torch.equal(logits, wide)


def test_asking_for_their_gradient_after_the_loss_warns():
    logits = tiny_twins(both)[1](TOKENS, TOKENS)[1]
    with pytest.warns(UserWarning, match="the loss has gone round these logits"):
        logits.retain_grad()


def test_without_targets_or_gradients_or_kernels_logits_are_plain():
    swapped = tiny_twins()[1]
    with torch.no_grad():
        assert type(swapped(TOKENS)) is torch.Tensor
    with without_kernels():
        assert type(swapped(TOKENS)) is torch.Tensor


def test_second_derivatives_and_torch_func():
    def penalty(model):
        grads = torch.autograd.grad(model(TOKENS, TOKENS), model.parameters(), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    def functional_grads(model):
        call = lambda weights: torch.func.functional_call(model, weights, (TOKENS, TOKENS))  # noqa: E731
        return torch.func.grad(call)(dict(model.named_parameters()))

    stock, swapped = tiny_twins(flat_loss)
    agree(stock, swapped, penalty)
    torch.testing.assert_close(functional_grads(swapped), functional_grads(stock))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["model", "head", "head and loss"])
def test_checkpoints_round_the_output_layer(reentrant, part):
    class Model(Tiny):
        def forward(self, hidden):
            if part == "model":
                return self.head(hidden)
            if part == "head":
                return checkpoint(self.head, hidden, use_reentrant=reentrant)
            tail = lambda x: flat_loss(self.head(x), TOKENS)  # noqa: E731
            return checkpoint(tail, hidden, use_reentrant=reentrant)

    def step(model):
        hidden = model.embed(TOKENS)
        if part == "model":
            return flat_loss(checkpoint(model, hidden, use_reentrant=reentrant), TOKENS)
        return flat_loss(model(hidden), TOKENS) if part == "head" else model(hidden)

    stock = Model().double()
    swapped = copy.deepcopy(stock)
    swap(swapped, loss=True)
    agree(stock, swapped, step)


OBSTACLES = {
    "has a hook": lambda m: m.head.register_forward_hook(lambda _m, _in, out: out.sin()),
    "computed at each call": lambda m: nn.utils.parametrizations.weight_norm(m.head),
    "": lambda m: wrap(m, "head"),
}


@pytest.mark.parametrize("reason", OBSTACLES)
@pytest.mark.parametrize("swaps_first", [False, True])
def test_where_deferring_is_unsafe_the_logits_are_computed(reason, swaps_first):
    stock, swapped = Tiny(flat_loss).double(), Tiny(flat_loss).double()
    swapped.load_state_dict(stock.state_dict())
    if swaps_first:
        swap(swapped, loss=True)
    for model in (stock, swapped):
        OBSTACLES[reason](model)
    if not swaps_first:
        report = swap(swapped, loss=True, example_inputs=(TOKENS, TOKENS))
        assert reason in report.swapped[""]
        assert "computed in full" in str(report)
    with kernels_run() as kernels:
        agree(stock, swapped, lambda model: model(TOKENS, TOKENS))
    assert kernels == {"cross_entropy": 1}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.wide = nn.Embedding(V, 8), nn.Linear(8, 8 * V)

    def forward(self, tokens):
        hidden = self.wide(self.embed(tokens)).unflatten(-1, (8, V)).mean(-1)
        return flat_loss(functional.linear(hidden, self.embed.weight), tokens)


def test_how_the_output_layer_is_found():
    model = Tied()
    assert swap(model, loss=True, example_inputs=TOKENS).swapped[""].startswith("embed + ")
    with fused():
        model(TOKENS)
    widest = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2000))
    assert "would fuse 1 with its cross-entropy" in str(swap(widest))
    assert swap(widest, loss=True).swapped[""].startswith("1 + ")
    assert "loss=True" not in str(swap(widest))
    square = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 9))
    assert "found no output layer" in str(swap(square, loss=True))
    assert "loss=True" not in str(swap(build("vit")[0]))
    with pytest.raises(TypeError, match="loss must be True or False"):
        swap(square, loss="yes")


def test_a_model_inside_another_that_is_never_called():
    holder = nn.Module()
    holder.policy, holder.frozen = build("gpt2")[0], build("llama")[0].requires_grad_(False)
    inputs = build("gpt2")[1]
    swap(holder, loss=True)
    with fused():
        holder.policy(**inputs)
    with fused():
        holder.frozen(**inputs)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("labelled", [False, True])
def test_the_check_tests_the_fused_loss(name, dtype, labelled):
    model, inputs = build(name)
    if not labelled:
        tokens = inputs.pop("labels")
        inputs |= {"decoder_input_ids": tokens} if name == "t5" else {}
    with kernels_run() as kernels:
        report = swap(model.to(dtype), loss=True, example_inputs=inputs)
    assert kernels["cross_entropy_both"] >= 3  # compared, watched and timed
    assert report.check.ran_kernel[""]
    assert "in full" not in str(report)


def test_the_check_catches_a_wrong_loss(monkeypatch):
    def wrong(*args, **kwargs):
        loss = ops.linear_cross_entropy(*args, **kwargs)
        return 1.1 * loss - 0.1 * loss.detach()

    monkeypatch.setattr("fusezoo.layers._swap.loss.logits.linear_cross_entropy", wrong)
    model, inputs = build("llama")
    with pytest.raises(SwapError, match="gradient of"):
        swap(model, loss=True, example_inputs=inputs)


def test_copies_and_pickles_stay_fused():
    model, inputs = build("bert")
    swap(model, loss=True)
    expected = model(**inputs).loss
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with fused():
            assert torch.equal(twin(**inputs).loss, expected)
