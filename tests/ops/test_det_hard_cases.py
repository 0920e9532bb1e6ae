"""Singular, badly scaled and non-finite matrices, against exact arithmetic."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fusezoo.ops.det import det, slogdet
from tests.ops.exact_det import exact_cofactors, exact_det, of_rank, rounded, value_and_gradient
from tests.ops.test_det import REAL, both_ops, logabsdet, well_conditioned


def diagonal(*entries):
    return torch.tensor(entries, dtype=torch.float64).diag().tolist()


def check_against_exact(matrix, device, rtol):
    """Every entry of every result must be right relative to its own size."""
    rows, dtype = matrix.tolist(), matrix.dtype
    exact, cofactors = exact_det(rows), exact_cofactors(rows)
    tolerance = {"rtol": rtol, "atol": 2 * torch.finfo(dtype).tiny * torch.finfo(dtype).eps}
    matrix = matrix.to(device)
    expected = rounded(exact, dtype), rounded(cofactors, dtype)
    assert_close(value_and_gradient(det, matrix), expected, **tolerance)

    log, inverse = value_and_gradient(logabsdet, matrix)
    assert slogdet(matrix).sign == (exact > 0) - (exact < 0)
    if exact == 0:
        assert log == -math.inf
        assert inverse.isnan().all()
        return
    expected_log = math.log(abs(exact.numerator)) - math.log(exact.denominator)
    assert log.item() == pytest.approx(expected_log, rel=rtol, abs=100 * rtol)
    expected = rounded([[entry / exact for entry in row] for row in cofactors], dtype)
    assert_close(inverse, expected, **tolerance)


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize(
    "rows",
    [
        [[0]],
        [[1, 2], [2, 4]],
        diagonal(2, 3, 0),
        diagonal(5, 0, 0),
        [[0, 1, 0], [0, 0, 1], [0, 0, 0]],  # every pivot is zero, yet the rank is n - 1
        [[1, 0, 2], [3, 0, 4], [5, 0, 7]],
    ],
)
def test_singular_matrices_give_exact_cofactors(backend, dtype, rows):
    check_against_exact(torch.tensor(rows, dtype=dtype), backend.device, 0)


def test_one_to_nine(backend):
    matrix = torch.arange(1.0, 10, dtype=torch.float64, device=backend.device).view(3, 3)
    expected = torch.tensor([[-3.0, 6, -3], [6, -12, 6], [-3, 6, -3]]).double()
    assert_close(value_and_gradient(det, matrix)[1], expected, rtol=1e-14, atol=0)


def test_singular_complex_matrix(backend):
    matrix = torch.tensor([[1, 1j], [1j, -1]], dtype=torch.complex128, device=backend.device)
    value, grad = value_and_gradient(det, matrix)
    assert (value.item(), grad.tolist()) == (0, [[-1, 1j], [1j, 1]])
    assert [part.item() for part in slogdet(matrix)] == [0, -math.inf]


def wild_matrices(dtype):
    limits = torch.finfo(dtype)
    big, root = (1e30, 1e25) if dtype is torch.float32 else (2.0**1000, 1e200)
    top, small, subnormal = 0.88 * limits.max, 1 / big, 8 * limits.tiny * limits.eps
    cases = [
        diagonal(big, big, small, small),
        diagonal(small, small, big, big),
        diagonal(big, big, 0),
        diagonal(root, root),
        diagonal(1 / root, 1 / root),
        diagonal(subnormal, top),
        [[top, top], [-top, top]],
        [[subnormal, 2 * subnormal], [3 * subnormal, subnormal]],
        [[big, big], [small, 2 * small]],  # the multiplier underflows
        [[big, small], [big, 2 * small]],
        [[small, big, 0], [0, small, big], [0, 0, big]],  # no scaling of rows and columns helps
        [[small, 0, 0], [big, small, 0], [0, big, big]],
        [[root**0.48, 1 / root], [0, root**0.48]],  # the inverse underflows, its cofactor does not
        [[small**0.6, root**0.1], [0, small**0.6]],  # the pivots are safe, the inverse overflows
    ]
    return [torch.tensor(rows, dtype=dtype) for rows in cases]


@pytest.mark.parametrize("dtype", REAL)
def test_nothing_overflows_on_the_way(backend, dtype):
    for matrix in wild_matrices(dtype):
        check_against_exact(matrix, backend.device, 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", REAL)
def test_complex_matrices_have_the_same_range(dtype):
    for matrix in wild_matrices(dtype):
        phase = 1j ** len(matrix)
        turned = torch.complex(torch.zeros_like(matrix), matrix)
        assert_close(slogdet(turned).logabsdet, slogdet(matrix).logabsdet)
        assert_close(slogdet(turned).sign, phase * slogdet(matrix).sign)
        sizes = [part.abs() for part in value_and_gradient(det, turned)]
        expected = [part.abs() for part in value_and_gradient(det, matrix)]
        assert_close(sizes, expected, rtol=8 * torch.finfo(dtype).eps, atol=0)


@settings(max_examples=15)
@given(st.integers(0, 2**31), st.integers(1, 4), st.sampled_from(REAL))
def test_scaling_rows_and_columns_scales_the_results(backend, seed, n, dtype):
    torch.manual_seed(seed)
    reach = 60 if dtype is torch.float32 else 500
    rows, columns = torch.randint(-reach, reach, (2, n)).to(dtype).exp2()
    # The scales choose the pivots. A Cauchy matrix has no small minor, so any choice is stable.
    matrix = 1 / (torch.randperm(n)[:, None] - torch.randperm(n) + 0.5).to(dtype)
    check_against_exact(
        rows[:, None] * matrix * columns, backend.device, 500 * torch.finfo(dtype).eps
    )


@settings(max_examples=15)
@given(st.integers(0, 2**31), st.integers(2, 6), st.integers(0, 3))
def test_cofactors_at_every_rank(backend, seed, n, deficit):
    torch.manual_seed(seed)
    matrix = of_rank(max(n - deficit, 0), n)
    expected = rounded(exact_cofactors(matrix.tolist()), torch.float64)
    bound = 1e-14 * torch.linalg.svdvals(matrix)[:-1].clamp(min=matrix.abs().max()).prod().item()
    grad = value_and_gradient(det, matrix.to(backend.device))[1]
    assert_close(grad, expected, rtol=0, atol=bound)


@pytest.mark.parametrize("n", [20, 70, 140])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_larger_singular_and_scaled_matrices(backend, dtype, n):
    if n > 32 and backend.name == "emulator":
        pytest.skip("beyond the CUDA kernels")
    regular = well_conditioned(n, dtype=dtype)
    inverse = torch.linalg.inv(regular).mH
    singular, lower, scaled = batch = regular.repeat(3, 1, 1).to(backend.device)
    singular[3], lower[:2] = 0, 0
    big = 2.0 ** (100 if dtype is torch.float32 else 900)
    scaled[0] *= big
    scaled[1] /= big

    value, grad = value_and_gradient(det, batch)
    expected = torch.zeros_like(grad)
    expected[0, 3], expected[2] = inverse[3], inverse
    grad[2, 0] *= big
    grad[2, 1] /= big
    whole = torch.linalg.det(regular)
    bound = 200 * n * torch.finfo(dtype).eps
    assert_close(value, torch.tensor([0, 0, 1]) * whole, rtol=bound, atol=0)
    assert_close(grad / whole.conj(), expected, rtol=0, atol=bound)
    log, grad = value_and_gradient(logabsdet, batch, batch.real.new_tensor([1, 0, 1]))
    assert log[:2].tolist() == [-math.inf] * 2
    assert [grad[0].isnan().all(), (grad[1] == 0).all(), grad[2].isfinite().all()] == [True] * 3


@pytest.mark.parametrize("n", [32, 50, 100, 300])
def test_regular_matrix_whose_det_underflows(backend, n):
    if n > 32 and backend.name == "emulator":
        pytest.skip("beyond the CUDA kernels")
    size = 0.01 if n == 32 else 0.1
    log, grad = value_and_gradient(logabsdet, size * torch.eye(n, device=backend.device))
    assert log.item() == pytest.approx(n * math.log(size), rel=1e-6)
    assert_close(grad, torch.eye(n) / size)


def test_weight_brings_a_cofactor_into_range(backend):
    for size, weight in [(1e20, 1e-30), (1e-23, 1e30), (1e30, 0.0)]:
        matrix = size * torch.eye(3, device=backend.device)
        grad = value_and_gradient(det, matrix, matrix.new_tensor(weight))[1]
        assert_close(grad, size * size * weight * torch.eye(3), rtol=1e-6, atol=0)


def test_no_closed_form_cancellation(backend):
    matrix = (20040 + torch.eye(3)).to(backend.device)
    assert det(matrix).item() == pytest.approx(60121, rel=1e-3)  # cond * eps is 7e-3


def test_small_entries_are_not_taken_for_zero(backend):
    matrix = torch.tensor([[0.01, 0.02], [0.03, 0.04]], dtype=torch.float64)
    grad = value_and_gradient(logabsdet, matrix.to(backend.device))[1]
    assert_close(grad, matrix.new_tensor([[-200, 150], [100, -50]]), rtol=0, atol=1e-12)


@both_ops
@pytest.mark.parametrize("n", [2, 9, 67])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0])
def test_a_bad_matrix_spares_its_neighbours(backend, bad, n, op):
    if n > 32 and backend.name == "emulator":
        pytest.skip("beyond the CUDA kernels")
    batch = well_conditioned(40, n).to(backend.device)
    clean = value_and_gradient(op, batch)
    batch[1, 0, -1] = batch[37, -1, 0] = bad
    batch[1, 1:, -1] = batch[37, :-1, 0] = 0
    spoilt = torch.isin(torch.arange(40), torch.tensor([1, 37]))
    results = value_and_gradient(op, batch)
    for result, before in zip(results, clean, strict=True):
        assert torch.equal(result[~spoilt], before[~spoilt])
    if bad != 0:
        assert all(part[spoilt].isnan().all() for part in (*results, slogdet(batch).sign.cpu()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_singular_logabsdet_without_upstream_gradient(backend, dtype):
    singular = [[1, 2], [2, 4]]
    batch = torch.tensor([singular, singular, diagonal(2, 4)], dtype=dtype, device=backend.device)
    grad = value_and_gradient(logabsdet, batch, batch.real.new_tensor([0, 1, 1]))[1]
    assert grad[0].tolist() == diagonal(0, 0)
    assert grad[1].isnan().all()
    assert grad[2].tolist() == diagonal(0.5, 0.25)


def test_zero_convention_touches_singular_matrices_only(backend):
    batch = torch.tensor([[[1.0, 2], [2, 4]], diagonal(2, 4), diagonal(2**-90, 2**-90)])
    value, grad = value_and_gradient(
        lambda x: det(x, singular_grad="zero"), batch.to(backend.device)
    )
    assert value.tolist() == [0, 8, 0]
    assert grad.tolist() == [diagonal(0, 0), diagonal(4, 2), diagonal(2**-90, 2**-90)]
