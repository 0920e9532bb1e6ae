"""Every row op, on every backend, against the NumPy engine."""

import pytest
import torch

from tests.backends import FLOAT_DTYPES
from tests.harness import BY_NAME, OPS, check, op_name, run

every_op = pytest.mark.parametrize("op", OPS, ids=op_name)
every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)

# Around a vector and a warp; several rows a block; whole blocks, aligned and not; rows too wide
# for a GPU's registers, aligned and not; enough rows for several partial sums.
SHAPES = [
    *[(3, width) for width in (1, 2, 7, 31, 32, 33, 520)],
    (8,),
    (2, 3, 5, 24),
    *[(2, width) for width in (4095, 4096, 4099, 8192, 8200)],
    (700, 48),
]


@every_op
@every_dtype
def test_shapes(op, dtype, backend):
    for shape in SHAPES:
        check(op, backend, op.inputs(shape, dtype, backend.device))


@pytest.mark.parametrize("op", [op for op in OPS if op.vectors], ids=op_name)
@every_dtype
def test_parameters_of_any_dtype(op, dtype, backend):
    for vector_dtype in FLOAT_DTYPES:
        check(op, backend, op.inputs((5, 264), dtype, backend.device, vector_dtype))


@pytest.mark.parametrize("op", [op for op in OPS if op.matrices == 2], ids=op_name)
@every_dtype
def test_terms_of_different_dtypes(op, dtype, backend):
    for residual_dtype in set(FLOAT_DTYPES) - {dtype}:
        wide_stream = residual_dtype is torch.float32 and dtype.itemsize == 2
        for width in (33, 40, 4095, 4096, 4099, 8192, 8200) if wide_stream else (40,):
            x, residual, *vectors = op.inputs((2, width), dtype, backend.device, torch.float32)
            residual = residual.detach().to(residual_dtype).requires_grad_()
            check(op, backend, [x, residual, *vectors])


def _relaid(tensor, layout):
    values = tensor.detach()
    if layout == "transposed":
        return values.t().contiguous().t()
    if layout == "expanded":
        return values[:1].expand(values.shape)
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
            changed[index] = _relaid(operand, layout).requires_grad_(index < count)
            check(op, backend, changed[:count], changed[count:])


@every_op
@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0)], ids=str)
def test_empty_tensors(op, shape, backend):
    inputs = op.inputs(shape, torch.float32, backend.device)
    found, grads = run(op, inputs)
    assert [t.shape for t in found] == [t.shape for t in grads + inputs]
    assert not any(tensor.any() for tensor in found)


@every_op
@every_dtype
def test_nan_stays_in_its_row(op, dtype, backend):
    inputs = op.inputs((5, 37), dtype, backend.device)
    clean, grads = run(op, inputs)
    with torch.no_grad():
        inputs[0][2, 3] = torch.nan
    found, _ = run(op, inputs, grads)
    assert found[0][2, 3].isnan()
    for value, truth in zip(found, clean[: len(grads) + op.matrices], strict=False):
        assert torch.equal(value[[0, 1, 3, 4]], truth[[0, 1, 3, 4]])


@every_op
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
    for index in range(len(inputs)):
        frozen = [t.detach().requires_grad_(i == index) for i, t in enumerate(inputs)]
        for create_graph in (False, True):
            loss = sum((out * grad).sum() for out, grad in zip(op(*frozen), grads, strict=True))
            (found,) = torch.autograd.grad(loss, frozen[index], create_graph=create_graph)
            torch.testing.assert_close(found, expected[len(grads) + index], rtol=1e-12, atol=1e-12)


@every_op
def test_without_autograd(op, backend):
    inputs = op.inputs((4, 9), torch.float32, backend.device)
    expected = op(*inputs)
    forward_kernels = [name for name in op.kernels if "backward" not in name]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), backend.runs(*forward_kernels):
            assert all(map(torch.equal, op(*inputs), expected))


@every_op
def test_output_may_be_changed_in_place(op, backend):
    inputs = op.inputs((4, 9), torch.float32, backend.device)
    grad = torch.randn(4, 9, device=backend.device)
    expected = torch.autograd.grad(op(*inputs)[0] * 2, inputs, grad)
    assert all(
        map(torch.equal, torch.autograd.grad(op(*inputs)[0].mul_(2), inputs, grad), expected)
    )
