"""Global-norm clipping and loss scaling."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusezoo.optim import MergedMomentum
from tests.backends import FLOAT_DTYPES
from tests.optim.oracle import LAYOUTS, give_grads, parameter


def measure(backend, grads):
    """The optimizer's norm of `grads`, and the exact one."""
    params = [parameter(torch.zeros_like(grad), backend.device) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(backend.device)
    optimizer = MergedMomentum(params, max_grad_norm=1)
    with backend.runs("gradient_norm", "merged_momentum"):
        optimizer.step()
    return optimizer.grad_norm.item(), math.hypot(*(x for g in grads for x in g.flatten().tolist()))


@pytest.mark.parametrize("limit", [0.5, 1e3, math.inf])
def test_clips_as_clip_grad_norm_does(backend, limit):
    ours = [parameter(torch.randn(n), backend.device, torch.float64) for n in (3, 0, 100)]
    theirs = [parameter(param) for param in ours]
    groups = [{"params": ours[:1]}, {"params": ours[1:]}]
    optimizer = MergedMomentum(groups, 0.1, weight_decay=0.1, max_grad_norm=limit)
    sgd = torch.optim.SGD(theirs, 0.1, 0.9, weight_decay=0.1)
    for _ in range(3):
        give_grads(ours, theirs)
        with backend.runs("gradient_norm", "merged_momentum"):
            optimizer.step()
        norm = torch.nn.utils.clip_grad_norm_(theirs, limit)
        sgd.step()
        assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-14)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-14, check_device=False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_norm_of_every_dtype_size_and_layout(backend, dtype, layout):
    shapes = [(1, 1), (0, 2), (3, 21), (5, 13), (2, 4096), (3, 2733)]
    found, exact = measure(backend, [LAYOUTS[layout](torch.randn(s).to(dtype)) for s in shapes])
    assert found == pytest.approx(exact, rel=1e-14 if dtype == torch.float64 else 3e-7)


def test_the_norms_error_does_not_grow_with_the_tensor(backend):
    """Only blocks are summed in float32. One running sum gives 102.438 for the larger."""
    small, large = (measure(backend, [torch.full((n, n), 0.1)])[0] for n in (256, 1024))
    assert large == pytest.approx(4 * small, rel=1e-7)
    assert f"{large:.3f}" == "102.400"


def test_norm_of_more_tensors_than_one_gpu_launch_takes(backend):
    grads = [torch.randn(3) for _ in range(150)] + [torch.randn(3).to(d) for d in FLOAT_DTYPES]
    found, exact = measure(backend, grads)
    assert found == pytest.approx(exact, rel=3e-7)


@given(
    dtype=st.sampled_from(FLOAT_DTYPES),
    places=st.lists(st.sampled_from([0, 1]) | st.floats(0, 1), min_size=1, max_size=3),
)
def test_norm_over_the_whole_range(backend, dtype, places):
    info = torch.finfo(dtype)
    low, high = math.log2(info.tiny), math.log2(info.max) - 4
    sizes = [2 ** (low + place * (high - low)) for place in places]
    grads = [(torch.rand(20, dtype=torch.float64) * size).to(dtype) for size in sizes]
    found, exact = measure(backend, grads)
    assert found == pytest.approx(exact, rel=1e-14 if dtype == torch.float64 else 3e-7, abs=0)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 6e37), (torch.float64, 1e300)])
def test_a_gradient_whose_squares_overflow_is_clipped(backend, dtype, size):
    param = parameter([0.0, 0.0], backend.device, dtype, grad=[3 * size, 4 * size])
    MergedMomentum([param], lr=1, max_grad_norm=5).step()
    assert param.tolist() == pytest.approx([-3, -4], rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("value", "limit", "expected"),
    [
        (0.0, 1, "0.0 [0.0, 0.0]"),
        (math.inf, 1, "inf [0.0, nan]"),
        (math.inf, math.inf, "inf [0.0, -inf]"),
        (math.nan, 1, "nan [nan, nan]"),
    ],
)
def test_zero_and_non_finite_norms(backend, dtype, value, limit, expected):
    param = parameter([0.0, 0.0], backend.device, dtype, grad=[0, value])
    optimizer = MergedMomentum([param], max_grad_norm=limit)
    optimizer.step()
    assert f"{optimizer.grad_norm.item()} {param.tolist()}" == expected


def test_the_norm_covers_the_rescaled_gradients_of_the_groups_that_clip(backend):
    params = [parameter(0.0, backend.device, grad=grad) for grad in (6, 4, 100)]
    options = [{"rescale_grad": 0.5}, {"maximize": True}, {"max_grad_norm": None}]
    groups = [{"params": [p], **option} for p, option in zip(params, options, strict=True)]
    optimizer = MergedMomentum(groups, lr=1, max_grad_norm=1)
    assert optimizer.grad_norm is None
    optimizer.step()
    assert optimizer.grad_norm.item() == 5
    assert [param.item() for param in params] == pytest.approx([-0.6, 0.8, -100])
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm is None


@pytest.mark.parametrize("dampening", [0, 0.5])
@pytest.mark.parametrize("overflow_at", [0, 2])
@pytest.mark.parametrize(
    ("dtype", "unscale_first"),
    [(torch.float32, False), (torch.float32, True), (torch.float16, False)],
)
def test_a_step_that_the_scaler_skips_never_was(
    backend, dtype, unscale_first, overflow_at, dampening
):
    scaled, plain = (parameter(torch.ones(19), backend.device, dtype) for _ in range(2))
    ours, unscaled = (
        MergedMomentum([param], 0.1, 0.9, dampening, 0.1, max_grad_norm=1)
        for param in (scaled, plain)
    )
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=256)
    for step in range(4):
        give_grads([plain])
        scaled.grad = scaler.scale(plain.grad.float()).to(dtype)
        if step == overflow_at:
            scaled.grad[3] = math.inf
        else:
            unscaled.step()
        if unscale_first:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        assert ours.grad_norm == (math.inf if step == overflow_at else unscaled.grad_norm)
    assert scaler.get_scale() == 128
    results = [(scaled, ours.state[scaled]), (plain, unscaled.state[plain])]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_captured_step_reads_lr_scale_and_overflow_when_replayed():
    param = parameter([0.0, 0.0], "cuda", torch.bfloat16, grad=[6, 8])
    lr, scale, found_inf = (torch.tensor(value, device="cuda") for value in (0.0, 1.0, 0.0))
    optimizer = MergedMomentum([param], lr, momentum=0, max_grad_norm=100)
    optimizer.grad_scale, optimizer.found_inf = scale, found_inf
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    lr.fill_(1)
    scale.fill_(2)
    graph.replay()
    found_inf.fill_(1)
    graph.replay()
    assert (param.tolist(), optimizer.grad_norm.item()) == ([-3, -4], 5)
