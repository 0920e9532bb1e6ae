"""The oneDNN products, forced on, so that every x86 machine tests them."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fusezoo.ops import _matmul
from tests.processors import processor
from tests.swap.models import assert_matches_float64, twins

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def products(monkeypatch):
    """Sends products of any size to oneDNN, and lists those that went."""
    monkeypatch.setattr(_matmul, "IS_FASTER", True)
    with processor() as calls:
        yield calls


@pytest.mark.parametrize(
    ("name", "linears"), [("gpt2", 6), ("bert", 7), ("encoder", 4), ("pre-norm-encoder", 4)]
)
def test_blocks_match_float64(products, name, linears):
    stock, swapped, inputs = twins(name)
    assert_matches_float64(swapped, stock, inputs)
    assert products["onednn"] == 3 * linears


@contextmanager
def switched_off():
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True


@pytest.mark.parametrize("context", [switched_off, lambda: FlopCounterMode(display=False)])
def test_it_stands_aside(products, context):
    _, swapped, inputs = twins("gpt2")
    with context():
        swapped(**inputs)
    assert not products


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
    assert products["onednn"] == 4 * 3  # four linear layers: forward, and two gradients
    for found, truth in zip(fused.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(found.grad, truth.grad.float())
