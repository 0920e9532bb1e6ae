"""Values and first derivatives of det and slogdet on ordinary input, on every backend."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fusezoo.ops.det import det, slogdet
from tests.ops.exact_det import value_and_gradient

ROOT = Path(__file__).parents[2]
REAL = [torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
BOTH_KERNELS = ("det_forward", "det_backward")


def logabsdet(input):
    return slogdet(input).logabsdet


both_ops = pytest.mark.parametrize("op", [det, logabsdet])


def well_conditioned(*shape, dtype=torch.float32):
    """Singular values from 0.5 to 2, and dense, so that pivoting has work to do."""
    wide = torch.promote_types(dtype, torch.float64)
    left, right = torch.linalg.qr(torch.randn(2, *shape, shape[-1], dtype=wide)).Q
    return (left * torch.empty(*shape, 1).uniform_(-1, 1).exp2() @ right).to(dtype)


def check_against_float64(input, device):
    wide = input.to(torch.promote_types(input.dtype, torch.float64))
    # By NumPy, as torch's LU cannot be relied on for a large batch.
    expected = torch.as_tensor(np.linalg.det(wide.numpy(force=True)))
    inverse = torch.from_numpy(np.linalg.inv(wide.numpy(force=True))).mH
    weight = torch.randn(input.shape[:-2], dtype=input.dtype)
    bound = 8 * input.shape[-1] * torch.finfo(input.dtype).eps
    input = input.to(device)

    value, grad = value_and_gradient(det, input, weight.to(device))
    assert value.dtype == grad.dtype == input.dtype
    assert_close(value.to(wide), expected, rtol=bound, atol=0)
    assert_close(grad / (weight * expected.conj())[..., None, None], inverse, rtol=0, atol=bound)

    value, grad = value_and_gradient(logabsdet, input, weight.real.to(device))
    assert value.dtype == input.dtype.to_real()
    assert_close(value.double(), expected.abs().log(), rtol=0, atol=bound)
    assert_close((grad / weight.real[..., None, None]).to(wide), inverse, rtol=0, atol=bound)
    assert_close(slogdet(input).sign.cpu().to(wide), expected.sgn(), rtol=0, atol=bound)


# Each side of every block size, vector width and group of CUDA lanes.
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32])
@pytest.mark.parametrize("dtype", REAL)
def test_small_matrices_run_on_the_kernels(backend, dtype, n):
    count = 67 if n <= 4 else 19 if n <= 8 else 5
    with backend.runs(*BOTH_KERNELS):
        check_against_float64(well_conditioned(count, n, dtype=dtype), backend.device)


@pytest.mark.parametrize("n", [33, 48, 64, 65, 71, 96, 150, 256, 257])
@pytest.mark.parametrize("dtype", REAL)
def test_kernels_end_at_their_largest_order(backend, dtype, n):
    if backend.name == "emulator":
        pytest.skip("the emulator's tensors are on the CPU, so they get the CPU's limit")
    with backend.runs(*(BOTH_KERNELS if n <= 256 and backend.name != "cuda" else ())):
        check_against_float64(well_conditioned(2, n, dtype=dtype), backend.device)


@pytest.mark.parametrize("n", [1, 2, 5, 40])
@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_matrices_go_through_torch(backend, dtype, n):
    with backend.runs():
        check_against_float64(well_conditioned(3, n, dtype=dtype), backend.device)
        check_against_float64(well_conditioned(n, dtype=dtype).mH, backend.device)


@pytest.mark.parametrize("batch", [(), (1,), (2, 1, 3), (0,), (2, 0)])
def test_any_batch_shape(backend, batch):
    check_against_float64(well_conditioned(*batch, 3), backend.device)


@both_ops
def test_any_strides_and_input_is_kept(backend, op):
    base = torch.randn(5, 9, 9, device=backend.device)
    before = base.clone()
    unaligned = base.flatten()[1:33].view(2, 4, 4)
    for view in (base.mT, base[::2, 1::2, :4], base[0].expand(3, 9, 9), unaligned):
        leaf = view.detach().requires_grad_()
        op(leaf).sum().backward()
        value, grad = value_and_gradient(op, view.clone(memory_format=torch.contiguous_format))
        assert torch.equal(op(view).cpu(), value)
        assert torch.equal(leaf.grad.cpu(), grad)
    assert torch.equal(base, before)


@both_ops
@pytest.mark.parametrize(("count", "n"), [(700, 5), (7, 70)])
def test_bits_do_not_depend_on_batch_or_threads(kernel_backend, op, count, n):
    if n > 32 and kernel_backend.name in ("cuda", "emulator"):
        pytest.skip("beyond the CUDA kernels")
    input = well_conditioned(count, n).to(kernel_backend.device)
    input[3, 0] = 0
    threads, results = torch.get_num_threads(), []
    try:
        for team in (1, 3):
            torch.set_num_threads(team)
            results.append(value_and_gradient(op, input))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert_close(value_and_gradient(op, input[4]), [x[4] for x in results[0]], rtol=0, atol=0)


def test_large_batches_after_the_thread_count_was_set():
    """torch's own LU can hang on them, so they get a process of their own."""
    script = f"""
import torch
from {__name__} import check_against_float64, well_conditioned

torch.manual_seed(0)
torch.set_num_threads(2)
check_against_float64(well_conditioned(2, 2, 260, dtype=torch.float64), "cpu")
check_against_float64(well_conditioned(3, 150, dtype=torch.complex128), "cpu")
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)


@pytest.mark.parametrize("dtype", [*REAL, torch.complex64])
def test_no_rows_give_one(dtype):
    input = torch.empty(2, 0, 0, dtype=dtype, requires_grad=True)
    sign, log = slogdet(input)
    assert (det(input).tolist(), sign.tolist(), log.tolist()) == ([1, 1], [1, 1], [0, 0])
    assert log.dtype == dtype.to_real()
    assert torch.autograd.grad(log.sum(), input)[0].shape == input.shape


@both_ops
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_are_computed_in_float32_and_rounded_once(backend, dtype, op):
    input = well_conditioned(4, 6, dtype=dtype).to(backend.device)
    value, grad = value_and_gradient(op, input.float())
    with backend.runs(*BOTH_KERNELS):
        assert_close(
            value_and_gradient(op, input), (value.to(dtype), grad.to(dtype)), rtol=0, atol=0
        )
    with torch.autocast(backend.device.type, dtype):
        assert_close(value_and_gradient(op, input), (value, grad.to(dtype)), rtol=0, atol=0)


@both_ops
def test_output_may_be_changed_in_place(backend, op):
    input = well_conditioned(2, 3).to(backend.device)
    doubled = value_and_gradient(lambda x: op(x).mul_(2), input)[1]
    assert_close(doubled, 2 * value_and_gradient(op, input)[1])


@both_ops
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_compiles_to_one_graph(backend, dtype, op):
    torch.compiler.reset()
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)
    input = well_conditioned(4, 3, dtype=dtype).to(backend.device)
    input[0, 0] = 0
    with backend.runs(*(() if dtype.is_complex else BOTH_KERNELS)):
        result = value_and_gradient(compiled, input)
    assert_close(result, value_and_gradient(op, input), equal_nan=True)


def test_fake_kernels_match_the_real_ones(kernel_backend):
    input = well_conditioned(2, 3, 4).to(kernel_backend.device).transpose(0, 1)
    weight, ops = input[..., 0, 0], torch.ops.fusezoo
    for op, arguments in [
        (ops.det_forward, (input,)),
        (ops.slogdet_forward, (input,)),
        (ops.det_backward, (input, weight, True)),
        (ops.det_lu, (input,)),
        (ops.det_lu_backward, (input, weight, False, *ops.det_lu(input))),
        (ops.det_hessian_product, (input, weight, input)),
    ]:
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def test_exported_graph_holds_only_torch_ops():
    class Both(torch.nn.Module):
        def forward(self, input):
            return det(input), *slogdet(input)

    program = torch.export.export(Both(), (torch.eye(4),))
    assert "ops.fusezoo" not in program.graph_module.code
    wild = torch.tensor([1e30, -1e30, 1e-30, 1e-30]).diag()
    assert_close(program.module()(wild), Both()(wild))


def test_det_exports_to_onnx():
    pytest.importorskip("onnxruntime")

    class Model(torch.nn.Module):
        def forward(self, input):
            return det(input)

    input = well_conditioned(2, 3)
    program = torch.onnx.export(Model().eval(), (input,), verbose=False)
    assert_close(program(input)[0], det(input))


@both_ops
def test_meta_tensors_give_shapes(op):
    input = torch.empty(2, 5, 3, 3, device="meta", requires_grad=True)
    assert op(input).shape == (2, 5)
    assert torch.autograd.grad(op(input).sum(), input)[0].shape == input.shape


@pytest.mark.parametrize("op", [det, slogdet])
@pytest.mark.parametrize(
    ("input", "error", "message"),
    [
        (torch.ones(2, 3), ValueError, r"square .* got \(2, 3\)"),
        (torch.ones(3), ValueError, r"square .* got \(3,\)"),
        (torch.ones(2, 2, dtype=torch.int64), TypeError, "float.* got torch.int64"),
        (torch.ones(2, 2, dtype=torch.bool), TypeError, "got torch.bool"),
        (torch.eye(2).to_sparse(), TypeError, "dense"),
        ([[1.0]], TypeError, "must be a Tensor, got list"),
    ],
)
def test_bad_input_is_named(op, input, error, message):
    with pytest.raises(error, match=f"^{op.__name__}: input .*{message}"):
        op(input)


def test_unknown_singular_grad_is_refused():
    with pytest.raises(ValueError, match="singular_grad must be 'exact' or 'zero', got 'none'"):
        det(torch.eye(2), singular_grad="none")


def test_raw_kernels_refuse_what_they_cannot_take(kernel_backend):
    def ones(*shape, dtype=None):
        return torch.ones(shape, dtype=dtype, device=kernel_backend.device)

    for input in (ones(2, 3), ones(257, 257), ones(0, 0), ones(2, 2, dtype=torch.float16)):
        with pytest.raises(RuntimeError, match="the det kernels take"):
            torch.ops.fusezoo.det_forward(input)
    with pytest.raises(RuntimeError, match="expected a tensor of 4 elements"):
        torch.ops.fusezoo.det_backward(ones(4, 2, 2), ones(3), False)
