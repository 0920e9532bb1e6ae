"""Dropout's masks: their generator, their statistics and their size."""

import math

import pytest
import torch

from fusezoo.ops import dropout, residual_norm
from fusezoo.ops._core import native
from fusezoo.ops.reference.dropout import philox

SIGMAS = 4.5


def kept(shape, p, device="cpu"):
    return dropout(torch.ones(shape, device=device), p) != 0


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        # The known answers that come with Random123.
        (0, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_known_answers(counter, key, expected):
    words = philox([torch.tensor(counter)] * 4, torch.tensor(key))
    assert [word.item() for word in words] == expected


@pytest.mark.parametrize("p", [1e-9, 0.1, 0.5, 1 / 3, 0.999])
def test_a_seed_gives_one_mask_on_every_path(p, kernel_backend):
    device = kernel_backend.device
    torch.manual_seed(3)
    with native.forced_backend("reference"):
        expected = kept((77, 131), p, device)
    torch.manual_seed(3)
    with kernel_backend.runs("dropout_mask", "dropout_apply"):
        assert torch.equal(kept((77, 131), p, device), expected)
    torch.manual_seed(3)
    ones = torch.ones(77, 131, device=device)
    assert torch.equal(residual_norm(ones, 0 * ones, p=p)[1] != 0, expected)


@pytest.mark.parametrize("p", [1e-5, 0.01, 0.1, 0.5, 0.9])
def test_keep_rate(p):
    mask = kept((2**17, 32), p)
    for dropped in ((~mask).flatten()[:, None], ~mask):  # in all, and for each bit of a word
        count = len(dropped)
        assert (dropped.sum(0) - p * count).abs().max() < SIGMAS * math.sqrt(
            p * (1 - p) * count
        ) + 1


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_correlation_between_neighbours_rows_calls_or_seeds(p):
    def standardized():
        return (kept(2**21, p).double() - (1 - p)) / math.sqrt(p * (1 - p))

    first, next_call = standardized(), standardized()
    torch.manual_seed(1)
    lags = [1, 2, 3, 4, 8, 16, 31, 32, 33, 128, 512, 768, 1024, 4096]
    for other in (next_call, standardized(), *(first.roll(lag) for lag in lags)):
        assert (first * other).mean().abs() < SIGMAS / math.sqrt(2**21)


def test_saves_one_bit_an_element(kernel_backend):
    saved = []
    x = torch.ones(64, 100, device=kernel_backend.device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        dropout(x, 0.3)
    assert saved == [6400 // 8]


def test_edge_probabilities_and_eval(backend):
    x = torch.randn(5, 9, device=backend.device, requires_grad=True)
    state = torch.get_rng_state()
    assert dropout(x, 0.0) is x
    assert dropout(x, 0.5, training=False) is x
    assert torch.equal(residual_norm(x, x, p=0.5, training=False)[1], 2 * x)
    assert torch.equal(torch.get_rng_state(), state)
    y = dropout(x, 1.0)
    assert not y.any()
    assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_randomness_under_vmap():
    ones = torch.ones(2, 200)
    assert torch.equal(*torch.vmap(dropout, randomness="same")(ones))
    assert not torch.equal(*torch.vmap(dropout, randomness="different")(ones))


def test_strides_are_kept():
    x = torch.ones(2, 3, 4, 5).permute(2, 0, 3, 1)
    assert dropout(x).stride() == x.stride()
