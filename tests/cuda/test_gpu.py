"""What only a GPU can show: streams, graph capture, and a second device."""

import pytest
import torch

from fusezoo import ops
from fusezoo.ops._core import native
from tests.cuda.steps import FORWARDS, Step, assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.fixture(params=FORWARDS)
def name(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _kernels_are_in_force():
    assert native.backend("cuda") == "cuda", native.failures


def on_side_stream(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = work()
    torch.cuda.current_stream().wait_stream(side)
    return result


def captured(work):
    """Runs `work` once, which makes its state, and then records it."""
    on_side_stream(work)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


def test_kernels_queue_on_the_current_stream(name, dtype):
    step, plain = Step(name, "cuda", dtype), Step(name, "cuda", dtype)
    batch = plain.next_batch()
    plain.feed(batch)
    expected = plain.run()  # This also loads the kernels, which may wait for the device.
    step.feed(torch.full_like(batch, torch.nan))

    def late():
        torch.cuda._sleep(200_000_000)  # A kernel on another stream overtakes this, and reads NaN.
        step.feed(batch)
        return step.run()

    assert_same_bits(on_side_stream(late), expected)


def test_a_step_never_waits_for_the_device(name, dtype):
    step = Step(name, "cuda", dtype)
    expected = step.run()[0].shape
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert step.run()[0].shape == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_whole_step_replays_from_a_graph(name, dtype):
    step, plain = Step(name, "cuda", dtype), Step(name, "cuda", dtype)
    graph, results = captured(step.run)
    plain.run()
    for _ in range(3):
        batch = plain.next_batch()
        step.feed(batch)
        plain.feed(batch)
        graph.replay()
        assert_same_bits(results, plain.run())


@pytest.mark.parametrize(
    "drop",
    [lambda x: ops.dropout(x, 0.5), lambda x: ops.residual_norm(x, 0 * x.detach(), p=0.5)[1]],
    ids=["dropout", "residual_norm"],
)
def test_each_replay_draws_a_fresh_mask(drop):
    ones = torch.ones(64, 256, device="cuda", requires_grad=True)

    def work():
        output = drop(ones)
        return output.detach(), torch.autograd.grad(output.sum(), ones)[0]

    graph, (output, gradient) = captured(work)
    masks = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(gradient, output)  # backward saw the mask of the same replay
        masks.append(output != 0)
        assert 0.45 < masks[-1].float().mean() < 0.55
    assert 0.45 < (masks[0] == masks[1]).float().mean() < 0.55


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device(name):
    with torch.cuda.device(1):
        expected = Step(name, "cuda:1", torch.float32).run()
    with torch.cuda.device(0):
        results = Step(name, "cuda:1", torch.float32).run()
        assert torch.cuda.current_device() == 0
    assert {result.device.index for result in results} == {1}
    assert_same_bits(results, expected)
    torch.testing.assert_close(
        results[0].cpu(), Step(name, "cpu", torch.float32).run()[0], rtol=1e-2, atol=1e-2
    )


def test_a_weight_on_another_device_is_refused():
    with pytest.raises(ValueError, match="weight"):
        ops.layer_norm(torch.ones(2, 8, device="cuda"), 8, torch.ones(8))
