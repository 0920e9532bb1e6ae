"""The oneDNN products, forced on, so that every x86 machine tests them."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from fusezoo.ops import _matmul
from tests.swap.models import assert_matches_float64, twins

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def products(monkeypatch):
    """Sends products of any size to oneDNN, and lists those that went."""
    monkeypatch.setattr(_matmul, "IS_FASTER", True)
    for limit in ("_MIN_MULTIPLY_ADDS", "_MIN_ROWS", "_MIN_FEATURES"):
        monkeypatch.setattr(_matmul, limit, 1)
    calls, product = [], _matmul._product
    monkeypatch.setattr(_matmul, "_product", lambda *args: calls.append(1) or product(*args))
    return calls


@pytest.mark.parametrize(
    ("name", "linears"), [("gpt2", 6), ("bert", 7), ("encoder", 4), ("pre-norm-encoder", 4)]
)
def test_blocks_match_float64(products, name, linears):
    stock, swapped, inputs = twins(name)
    assert_matches_float64(swapped, stock, inputs)
    assert len(products) == 3 * linears


def test_a_torch_without_the_private_op_keeps_its_own_products(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD"}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert _matmul._is_faster_here()
    monkeypatch.setattr(_matmul.private, "onednn_linear", None)
    assert not _matmul._is_faster_here()


def laid_out(shape, layout):
    if layout == "transposed":
        return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "sliced":
        return torch.randn(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
    return torch.randn(shape[-1]).expand(shape) if layout == "expanded" else torch.randn(shape)


@given(
    sizes=st.tuples(*[st.integers(1, 70)] * 3),
    layouts=st.tuples(*[st.sampled_from(["dense", "transposed", "sliced", "expanded"])] * 4),
    wanted=st.tuples(*[st.booleans()] * 3).filter(any),
    create_graph=st.booleans(),
)
def test_any_layout_and_any_set_of_gradients(sizes, layouts, wanted, create_graph):
    rows, inputs, outputs = sizes
    shapes = [(2, rows, inputs), (outputs, inputs), (outputs,), (2, rows, outputs)]
    *operands, upstream = map(laid_out, shapes, layouts)
    leaves = [t.requires_grad_() for t, want in zip(operands, wanted, strict=True) if want]
    actual = _matmul.linear(*operands).mul_(2)
    exact = 2 * functional.linear(*(t.double() for t in operands)).float()
    torch.testing.assert_close(actual, exact, rtol=1e-5, atol=1e-4)
    gradients = [
        torch.autograd.grad(output, leaves, upstream, create_graph=create_graph)
        for output in (actual, exact)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)


def test_second_derivatives():
    input, weight = (torch.randn(5, 4, requires_grad=True) for _ in range(2))

    def penalty_gradient(output):
        (gradient,) = torch.autograd.grad(output.sin().sum(), input, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (input, weight))

    actual = penalty_gradient(_matmul.linear(input, weight, None))
    exact = penalty_gradient(input.double() @ weight.double().T)
    torch.testing.assert_close(actual, exact, rtol=1e-4, atol=1e-4)


@contextmanager
def switched_off():
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True


@pytest.mark.parametrize(
    "context", [switched_off, lambda: torch.autocast("cpu"), lambda: FlopCounterMode(display=False)]
)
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
    assert len(products) == 4 * 3  # four linear layers: forward, and two gradients
    for found, truth in zip(fused.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(found.grad, truth.grad.float())
