"""The steps that test_gpu.py builds on, wherever they can run."""

import pytest
import torch

from fusezoo import ops
from fusezoo.ops._core import native
from tests.cuda.steps import FORWARDS, Step, assert_same_bits


def test_every_op_with_a_cuda_kernel_takes_a_step():
    # Every step ends in an update, and dropout has tests of its own, as its masks differ.
    assert set(ops.__all__) - set(FORWARDS) == {"attention", "dropout", "merged_momentum_"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FORWARDS)
def test_a_step_gives_the_same_bits_every_time(kernel_backend, name, dtype):
    """The emulator takes each launch in another order, so there this also finds races."""
    before = native.kernel_calls()
    first, *others = (Step(name, kernel_backend.device, dtype) for _ in range(4))
    for step in (first, *others):
        step.feed(step.next_batch())
    expected = first.run()
    for step in others:
        assert_same_bits(step.run(), expected)

    ran = native.kernel_calls() - before
    assert {backend for _, backend in ran} == {kernel_backend.name}
    assert len(ran) >= 3  # forward, backward and update
