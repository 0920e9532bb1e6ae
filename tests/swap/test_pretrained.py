"""Real weights have outliers that random ones lack."""

import copy

import pytest
import torch
import transformers

from fusezoo.layers._swap import swap
from tests.swap.models import kernels_run

pytestmark = pytest.mark.pretrained

TEXTS = ["The river froze early that year, and the mill stood", "A good knife is safer than a dull"]


def fetch(name, auto_class):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = auto_class.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    return model.eval(), torch.tensor([tokenizer(text).input_ids[:8] for text in TEXTS])


def fine_tune(model, tokens):
    """Eval mode keeps dropout off."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize(
    ("name", "auto_class", "joined_norms"),
    [
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, 6),
        ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, 24),
    ],
)
def test_same_logits_and_fine_tuning_curve(name, auto_class, joined_norms):
    stock, tokens = fetch(name, auto_class)
    swapped = copy.deepcopy(stock)
    assert not swap(swapped).skipped
    with torch.no_grad(), kernels_run() as kernels:
        logits = swapped(tokens).logits
        exact = copy.deepcopy(stock).double()(tokens).logits
    assert kernels["residual_norm"] == joined_norms
    torch.testing.assert_close(logits.double(), exact, rtol=1e-5, atol=2e-4)

    expected = fine_tune(stock, tokens)
    assert expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(fine_tune(swapped, tokens), expected, rtol=0, atol=1e-4)
