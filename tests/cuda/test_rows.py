"""What the CUDA kernels do their own way: odd widths, gaps between rows, and rare rows."""

import pytest
import torch

from fusezoo.ops import _norm, residual_bias
from tests.backends import FLOAT_DTYPES
from tests.entries.entry import ROW_SHAPES
from tests.harness import BY_NAME, assert_rounded, check, ops_where, oracle, run

row_ops = ops_where(lambda op: op.shapes is ROW_SHAPES)
norms = ops_where(lambda op: op.shapes is ROW_SHAPES and "norm" in op.kernels[0])


@pytest.fixture
def gpu(kernel_backend):
    if kernel_backend.name not in ("cuda", "emulator"):
        pytest.skip("for the CUDA kernels")
    return kernel_backend


@row_ops
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_rows_that_start_anywhere_in_an_access(op, dtype, gpu):
    # Rows repeat their start after 8, 4 and 2; and the widest, which no block holds.
    for shape in [(21, 13), (16, 9), (300, 5), (11, 250), (9, 516), (2, 16384), (3, 32771)]:
        check(op, gpu, op.inputs(shape, dtype, gpu.device))


@pytest.mark.parametrize("name", ["layer_norm", "residual_rms_dropout"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("room", [512, 8192, 12288, 16384])
def test_odd_rows_that_only_just_fit_a_warp_or_a_block(name, dtype, room, gpu):
    op = BY_NAME[name]
    for short in (7, 6, 3, 1):
        check(op, gpu, op.inputs((8, room - short), dtype, gpu.device))


def copies_made(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return sum(event.name == "aten::copy_" for event in profile.events())


@row_ops
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [40, 8200])
@pytest.mark.parametrize("layout", ["part of a projection", "one token", "one row for all"])
def test_evenly_spaced_rows_are_read_where_they_lie(op, dtype, width, layout, gpu):
    def spaced(dense):
        if dense.dim() == 1:
            return dense
        dense = dense.detach()
        if layout == "one row for all":
            return dense[:1, :1].expand(dense.shape)
        if layout == "one token":
            return torch.stack([dense * torch.nan, dense], 2)[:, :, 1]
        parts = [dense * torch.nan, dense, dense[..., :8] * torch.nan]
        return torch.cat(parts, 2)[..., dense.shape[-1] : -8]

    inputs = [spaced(t).requires_grad_() for t in op.inputs((2, 2, width), dtype, gpu.device)]
    grads = [spaced(grad) for grad in run(op, inputs)[1]]
    check(op, gpu, inputs, grads)
    assert copies_made(lambda: run(op, inputs, grads)) == 0


def test_the_count_of_copies_sees_one(gpu):
    op = BY_NAME["layer_norm_bare"]
    x = torch.randn(8, 8, device=gpu.device).t().requires_grad_()
    assert copies_made(lambda: op(x)) == 1


@norms
@pytest.mark.parametrize("shape", [(900, 16), (500, 13), (40, 600), (12, 1031), (5, 8203)], ids=str)
def test_rows_for_the_slow_path_among_ordinary_ones(op, shape, gpu):
    inputs = op.inputs(shape, torch.float32, gpu.device)
    rare = torch.rand(shape[0]) < 0.3
    rare[-1] = True
    with torch.no_grad():
        inputs[0][rare] *= 1e25
    found, grads = run(op, inputs)
    expected = run(
        op, [t.detach().double().requires_grad_() for t in inputs], [g.double() for g in grads]
    )[0]
    for value, truth in zip(found, expected, strict=True):
        scale = truth.abs().amax(-1, keepdim=True)
        assert ((value - truth).abs() <= 32 * torch.finfo(torch.float32).eps * scale).all()


@pytest.fixture
def autocast(gpu, monkeypatch):
    """Autocast as it is for LayerNorm on a GPU, for RMSNorm and on the emulator too."""
    device = gpu.device.type
    monkeypatch.setattr(_norm, "_WIDENING_DEVICES", (device,))
    for devices in _norm._FLOAT32_UNDER_AUTOCAST.values():
        monkeypatch.setitem(devices, device, True)
    return torch.autocast(device, torch.bfloat16)


@norms
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [40, 37, 32776])
def test_autocast_costs_no_pass_and_no_rounding(op, dtype, width, gpu, autocast):
    inputs = op.inputs((3, width), dtype, gpu.device, torch.float32)
    with autocast, gpu.runs(*op.kernels):
        found, grads = run(op, inputs)
        assert copies_made(lambda: run(op, inputs, grads)) == 0
    assert [t.dtype for t in found[: len(grads)]] == [torch.float32, dtype][: len(grads)]
    expected = oracle(op, inputs, grads, found[1] if len(grads) == 2 else None)
    for value, truth in zip(found, expected, strict=True):
        assert_rounded(value, truth)


def test_second_derivatives_under_autocast(gpu, autocast):
    def slope_and_curvature(x, dy):
        (slope,) = torch.autograd.grad(BY_NAME["layer_norm_bare"](x), x, dy, create_graph=True)
        return slope, torch.autograd.grad(slope[0], x)[0]

    x = torch.randn(8, device=gpu.device).bfloat16().requires_grad_()
    dy = torch.randn(8, device=gpu.device)
    with autocast:
        found = slope_and_curvature(x, dy)
    expected = slope_and_curvature(x.detach().double().requires_grad_(), dy.double())
    for value, truth in zip(found, expected, strict=True):
        assert_rounded(value, truth.detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_wide_float32_stream(dtype, gpu):
    op = BY_NAME["residual_norm"]
    x, *others = op.inputs((2, 16392), torch.float32, gpu.device)
    check(op, gpu, [x.detach().to(dtype).requires_grad_(), *others])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_learned_alpha_over_odd_rows(dtype, gpu):
    x, residual, dy = torch.randn(3, 21, 13).to(gpu.device, dtype)
    alpha = torch.tensor(0.75, requires_grad=True)
    residual_bias(x, residual, alpha=alpha).backward(dy)
    assert_rounded(alpha.grad, (dy.double() * residual.double()).sum(), scale=17)


@pytest.mark.parametrize("alpha", [1, 0, 0.1, -1 / 3, 1e-25, 1e-60, 1e45])
def test_float32_sums_are_rounded_once_without_float64(alpha, gpu):
    scales = torch.randint(-12, 12, (3, 4096)).double().exp2()
    x, residual, bias = torch.randn(3, 4096, dtype=torch.float64) * scales
    residual = residual / min(max(abs(alpha) or 1, 1e-30), 1e30)
    terms = [term.float() for term in (x * (alpha != 1e-60), residual, bias * (alpha != 1e-60))]
    found = residual_bias(*(term.to(gpu.device) for term in terms), alpha=alpha).cpu()
    x, residual, bias = (term.double() for term in terms)
    exact, size = x + alpha * residual + bias, x.abs() + (alpha * residual).abs() + bias.abs()
    assert ((found - exact).abs() <= (exact.float() - exact).abs() + 2.0**-44 * size).all()


def test_a_misaligned_output_buffer(gpu):
    x, residual = torch.randint(-9, 9, (2, 3, 16), device=gpu.device).float()
    memory = x.new_zeros(50)
    residual_bias(x, residual, output=memory[1:49].view(3, 16))
    assert memory.tolist() == [0, *(x + residual).flatten().tolist(), 0]
