import dataclasses
import math

import pytest
import torch

from benchmarks.step import saved_bytes, training_step
from fusezoo.ops._core import native
from fusezoo.recipes.gpt.fused import FusedBlock
from fusezoo.recipes.gpt.model import GPT, Block, GPTSettings, Rotary, generate, next_token_loss
from fusezoo.recipes.train import compose

SMALL = dataclasses.replace(GPTSettings(**compose()["model"]), depth=2, width=24, context=7)
VOCABULARY = 11


def build(block, **changes):
    torch.manual_seed(0)
    return GPT(dataclasses.replace(SMALL, **changes), VOCABULARY, block)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"norm": "rms"},
        {"bias": False, "positions": "learned", "init": "gpt2", "tie_head": True},
    ],
)
def test_fused_has_the_weights_and_gradients_of_stock_in_float64(changes):
    stock, fused = build(Block, **changes), build(FusedBlock, **changes)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        for parameter in stock.parameters():  # Norms start all alike, which would hide a mix-up.
            parameter.add_(0.1 * torch.randn_like(parameter))
    fused.load_state_dict(stock.state_dict())
    windows = torch.randint(VOCABULARY, (3, 8))
    losses = [next_token_loss(model, windows) for model in (stock.double(), fused)]
    assert losses[1].item() == pytest.approx(losses[0].item(), abs=2e-6)
    exact = torch.autograd.grad(losses[0], list(stock.parameters()))
    gradients = torch.autograd.grad(losses[1], list(fused.parameters()))
    torch.testing.assert_close(gradients, exact, check_dtype=False, rtol=1e-4, atol=1e-6)


def test_fused_model_leaves_torch_no_sum_norm_or_activation():
    model = build(FusedBlock, dropout=0.1)
    before = native.kernel_calls()
    with torch.profiler.profile() as profile:
        model(torch.zeros(1, 7, dtype=torch.int64))
    ran = {event.key: event.count for event in profile.key_averages()}
    assert not ran.keys() & {"aten::add", "aten::gelu", "aten::layer_norm", "aten::bernoulli_"}
    assert ran["aten::addmm"] == SMALL.depth  # Only the queries, keys and values keep their bias.
    calls = {kernel: count for (kernel, _), count in (native.kernel_calls() - before).items()}
    assert calls["norm_forward"] == 1  # Only the embeddings' norm follows no sum.
    assert calls["residual_norm_forward"] == 2 * calls["bias_gelu_forward"] == 2 * SMALL.depth


@pytest.mark.parametrize("block", [Block, FusedBlock])
@pytest.mark.parametrize("key", ["dropout", "attention_dropout"])
def test_dropout_acts_only_in_training(block, key):
    tokens = torch.randint(VOCABULARY, (2, 7))
    model, plain = build(block, **{key: 0.5}), build(block)
    assert not torch.equal(model(tokens), model(tokens))
    assert torch.equal(model.eval()(tokens), plain(tokens))


def test_a_position_cannot_see_later_ones():
    model, tokens = build(FusedBlock), torch.arange(7)[None]
    torch.testing.assert_close(model(tokens)[:, :4], model(tokens[:, :4]))


def test_rotary_turns_queries_and_keys_by_position():
    qkv = torch.randn(1, 7, 3, 4, 6, dtype=torch.float64)
    turned = Rotary(SMALL).double()(qkv.flatten(2)).view_as(qkv)
    assert torch.equal(turned[:, :, 2], qkv[:, :, 2])
    for position, part, pair in [(5, 0, 0), (3, 1, 2)]:
        angle = position * 10_000 ** (-pair / 3)
        x, y = qkv[0, position, part, 1, 2 * pair : 2 * pair + 2].tolist()
        cos, sin = math.cos(angle), math.sin(angle)
        got = turned[0, position, part, 1, 2 * pair : 2 * pair + 2].tolist()
        assert got == pytest.approx([x * cos - y * sin, x * sin + y * cos], abs=1e-14)


def test_cold_sampling_takes_the_likeliest_token():
    model, prompt = build(Block), torch.arange(9)
    drawn = generate(model, prompt, length=3, temperature=1e-300, seed=0)
    assert len(drawn) == 3
    assert drawn[0] == model(prompt[None, -7:])[0, -1].argmax()


def test_benchmarked_steps_agree():
    stock, fused = training_step("stock", "sgd"), training_step("fused", "momentum")
    for _ in range(2):
        assert fused().item() == pytest.approx(stock().item(), abs=1e-5)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_fused_saves_no_more_for_backward(dropout):
    assert 0 < saved_bytes("fused", dropout=dropout) <= saved_bytes("stock", dropout=dropout)
