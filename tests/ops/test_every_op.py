"""Every op, on every backend, against the NumPy engine."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from fusezoo import ops
from fusezoo.ops._core import native
from tests.backends import FLOAT_DTYPES, Backend
from tests.harness import (
    BY_NAME,
    check,
    every_op,
    leaves,
    ops_where,
    run,
)

every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)


def test_every_differentiable_op_has_an_entry():
    public = {name for name in ops.__all__ if not name.endswith("_")}
    assert public <= set(BY_NAME)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm_picked", "det"])
@pytest.mark.parametrize("fault", ["value", "gradient", "dtype", "path"])
def test_the_check_can_fail(name, fault):
    op = BY_NAME[name]

    def faulty(library, x, *rest):
        if library is ops and fault == "gradient":
            x = x + 1e-4 * (x - x.detach())
        with native.forced_backend("reference") if fault == "path" else nullcontext():
            output = op.call(library, x, *rest)
        if library is ops and fault == "value":
            return output + 1e-4
        return output.double() if library is ops and fault == "dtype" else output

    inputs = op.inputs((4, 9), torch.float32)
    check(op, Backend(native.backend()), inputs)
    with pytest.raises(AssertionError):
        check(replace(op, call=faulty), Backend(native.backend()), inputs)


@every_op
@every_dtype
def test_shapes(op, dtype, backend):
    for shape in op.shapes:
        check(op, backend, op.inputs(shape, dtype, backend.device))


@ops_where(lambda op: op.parameters)
@every_dtype
def test_parameters_of_any_dtype(op, dtype, backend):
    for parameter_dtype in FLOAT_DTYPES:
        check(op, backend, op.inputs((5, 264), dtype, backend.device, parameter_dtype))


@ops_where(lambda op: len(op.data) > 1 and op.mixes_dtypes)
@every_dtype
def test_terms_of_different_dtypes(op, dtype, backend):
    for residual_dtype in set(FLOAT_DTYPES) - {dtype}:
        wide_stream = residual_dtype is torch.float32 and dtype.itemsize == 2
        for width in (33, 40, 4095, 4096, 4099, 8192, 8200) if wide_stream else (40,):
            x, residual, *rest = op.inputs((2, width), dtype, backend.device, torch.float32)
            residual = residual.detach().to(residual_dtype).requires_grad_()
            check(op, backend, [x, residual, *rest])


def _relaid(tensor, layout):
    values = tensor.detach()
    if layout == "transposed":
        backwards = list(reversed(range(values.dim())))
        return values.permute(backwards).contiguous().permute(backwards)
    if layout == "expanded":
        return (values[:1] if values.dim() else values).expand(values.shape)
    storage = values.new_zeros(2 * values.numel() + 1)
    view = storage[1::2] if layout == "every other" else storage[1 : values.numel() + 1]
    return view.view(values.shape).copy_(values)


@every_op
@pytest.mark.parametrize("layout", ["transposed", "expanded", "every other", "misaligned"])
def test_layouts_of_each_operand(op, layout, backend):
    for dtype in (torch.float32, torch.bfloat16):
        operands = op.inputs((6, 40), dtype, backend.device)
        count = len(operands)
        operands += run(op, operands)[1]
        for index, operand in enumerate(operands):
            changed = list(operands)
            changed[index] = _relaid(operand, layout).requires_grad_(operand.requires_grad)
            check(op, backend, changed[:count], changed[count:])


@every_op
@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0)], ids=str)
def test_empty_tensors(op, shape, backend):
    inputs = op.inputs(shape, torch.float32, backend.device)
    found, grads = run(op, inputs)
    assert [t.shape for t in found] == [t.shape for t in grads + leaves(inputs)]
    assert not any(tensor.any() for tensor in found[len(grads) :])


@every_op
@every_dtype
def test_nan_stays_in_its_row(op, dtype, backend):
    inputs = op.inputs((5, 37), dtype, backend.device)
    clean, grads = run(op, inputs)
    with torch.no_grad():
        inputs[0][2].view(-1)[3] = torch.nan
    found, _ = run(op, inputs, grads)
    assert found[0].isnan().any()
    for value, truth in zip(found, clean[: len(grads) + len(op.data)], strict=False):
        if value.dim():  # not a mean over the batch
            assert torch.equal(value[[0, 1, 3, 4]], truth[[0, 1, 3, 4]])


@ops_where(lambda op: not op.multiplies_by_library)
def test_same_bits_for_any_thread_count(op, kernel_backend):
    inputs = op.inputs((1100, 130), torch.float32, kernel_backend.device)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected, grads = run(op, inputs)
        for threads in (2, 5):
            torch.set_num_threads(threads)
            assert all(map(torch.equal, run(op, inputs, grads)[0], expected))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["layer_norm", "residual_bias", "residual_norm", "bias_gelu"])
def test_more_rows_than_a_grid_dimension_holds(name, backend):
    op = BY_NAME[name]
    check(op, backend, op.inputs((66000, 3), torch.float32, backend.device))


@every_op
def test_gradients_of_some_inputs_only(op, backend):
    inputs = op.inputs((4, 9), torch.float64, backend.device)
    expected, grads = run(op, inputs)
    for index in range(len(leaves(inputs))):
        frozen = [t.detach().requires_grad_(i == index) for i, t in enumerate(inputs)]
        for create_graph in (False, True):
            loss = sum((out * grad).sum() for out, grad in zip(op(*frozen), grads, strict=True))
            (found,) = torch.autograd.grad(loss, frozen[index], create_graph=create_graph)
            torch.testing.assert_close(found, expected[len(grads) + index], rtol=1e-12, atol=1e-12)


@every_op
def test_without_autograd(op, backend):
    inputs = op.inputs((4, 9), torch.float32, backend.device)
    expected = op(*inputs)
    forward_kernels = op.forward_kernels or [name for name in op.kernels if "backward" not in name]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), backend.runs(*forward_kernels):
            assert all(map(torch.equal, op(*inputs), expected))


@every_op
def test_output_may_be_changed_in_place(op, backend):
    inputs = op.inputs((4, 9), torch.float32, backend.device)
    grad = torch.randn_like(op(*inputs)[0])
    expected = torch.autograd.grad(op(*inputs)[0] * 2, leaves(inputs), grad)
    assert all(
        map(
            torch.equal, torch.autograd.grad(op(*inputs)[0].mul_(2), leaves(inputs), grad), expected
        )
    )
