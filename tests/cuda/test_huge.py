"""Tensors of over 2^31 elements. They run on a GPU with room, or with FUSEZOO_TEST_HUGE=1.

The input repeats a small tile, so the answer repeats too. The tile's size is no factor of a power
of two: an offset that wraps round lands on the wrong element.
"""

import os

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from fusezoo import ops
from fusezoo.ops.det import det
from tests.cuda.steps import ROW_FORWARDS, targets

ROWS, WIDTH = 7, 1032
REPEATS = 2**31 // (ROWS * WIDTH) + 100
NEEDED_BYTES = 15 * 2**30


@pytest.fixture
def tile(kernel_backend):
    if kernel_backend.name == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < NEEDED_BYTES:
            pytest.skip("needs 15 GiB of free GPU memory")
    elif os.environ.get("FUSEZOO_TEST_HUGE") != "1":
        pytest.skip("needs 15 GiB of memory and FUSEZOO_TEST_HUGE=1")
    return torch.randn(ROWS, WIDTH, device=kernel_backend.device, dtype=torch.bfloat16)


def assert_repeats(huge, small):
    """The last tiles, which lie either side of 2^31, and a sample of the others."""
    tiles = huge.detach().view(REPEATS, *small.shape)
    for part in (tiles[-200:], tiles[::997]):
        torch.testing.assert_close(part, small.detach().expand_as(part))


@pytest.mark.parametrize("name", ROW_FORWARDS)
def test_rows(tile, name):
    weight, bias = (torch.randn(WIDTH, device=tile.device, requires_grad=True) for _ in range(2))
    small = tile.clone().requires_grad_()
    expected = ROW_FORWARDS[name](small, weight, bias)
    grads = torch.autograd.grad(expected, (small, weight, bias), tile, materialize_grads=True)

    huge = tile.repeat(REPEATS, 1).requires_grad_()
    output = ROW_FORWARDS[name](huge, weight, bias)
    assert_repeats(output, expected)
    edge = get_gradient_edge(output)
    del output  # to make room for the gradient
    actual = torch.autograd.grad(edge, (huge, weight, bias), huge.detach(), materialize_grads=True)
    assert_repeats(actual[0], grads[0])
    for total, one_tile in zip(actual[1:], grads[1:], strict=True):
        # Tighter than the 100 tiles past 2^31, which are 3e-4 of the sum.
        torch.testing.assert_close(total / REPEATS, one_tile, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_layer", [False, True])
def test_losses(tile, has_layer):
    """With the layer, it is the logits that are so many."""
    weight = torch.randn(WIDTH, 8, device=tile.device) / 3

    def results(rows):
        rows.requires_grad_()
        if has_layer:
            losses = ops.linear_cross_entropy(rows, weight, targets(rows), reduction="none")
        else:
            losses = ops.cross_entropy(rows, targets(rows), reduction="none")
        return losses, *torch.autograd.grad(losses.sum(), rows)

    small = tile[:, :8].float() if has_layer else tile
    for actual, expected in zip(results(small.repeat(REPEATS, 1)), results(small), strict=True):
        assert_repeats(actual, expected)


def test_dropout(tile):
    output = ops.dropout(tile.repeat(REPEATS, 1), 0.5)
    start, end = output.flatten()[: 50 * tile.numel()], output.flatten()[2**31 :]
    kept = end[: len(start)] != 0
    assert 0.49 < kept.float().mean() < 0.51
    assert 0.49 < (kept == (start != 0)).float().mean() < 0.51
    last = output[-ROWS:]
    assert torch.equal(last, torch.where(last == 0, 0, 2 * tile))


def test_momentum(tile):
    def step(param):
        velocity = torch.zeros_like(param)
        ops.merged_momentum_([param], [param.clone()], [velocity], 0.25)
        return param, velocity

    for actual, expected in zip(step(tile.repeat(REPEATS, 1)), step(tile.clone()), strict=True):
        assert_repeats(actual, expected)


def test_det(tile):
    matrices = tile.float().view(-1, 2, 2)
    assert_repeats(det(matrices.repeat(REPEATS, 1, 1)), det(matrices))
