"""Everyday singular and mid-sized matrices: exact answers, without the slowest path."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fusezoo.ops.det import det, slogdet
from fusezoo.ops.reference import det as reference
from tests.ops.exact_det import value_and_gradient
from tests.ops.test_det import REAL, logabsdet, well_conditioned
from tests.ops.test_det_hard_cases import wild_matrices


@pytest.fixture
def cpu_backend(backend):
    if backend.name in ("cuda", "emulator"):
        pytest.skip("these orders are beyond the CUDA kernels")


@pytest.fixture
def without_unbounded_elimination(monkeypatch):
    eliminate = reference.det_and_cofactors

    def of_nothing(matrices):
        assert len(matrices) == 0
        return eliminate(matrices)

    monkeypatch.setattr(reference, "det_and_cofactors", of_nothing)


@pytest.mark.usefixtures("cpu_backend", "without_unbounded_elimination")
@pytest.mark.parametrize("n", [9, 100, 260])
@pytest.mark.parametrize("dtype", [*REAL, torch.complex64])
def test_padded_and_repeated_items(backend, dtype, n):
    points = 4 * torch.randn(n, 2, dtype=torch.float64)
    points[[5, 7]] = points[[2, 3]]
    kernel = (points[:, None] - points).square().sum(-1).neg().exp().to(dtype)  # with underflow
    rows, columns = torch.randn(2, n, n, dtype=dtype)
    rows[-2:], columns[:, [0, 4]] = 0, 0
    batch = torch.stack([rows @ rows.mH, rows, columns, kernel])

    value, grad = value_and_gradient(det, batch)
    log, inverse = value_and_gradient(logabsdet, batch)
    # LAPACK multiplies by reciprocals, so there a repeated row may leave a rounding error.
    exact = slice(4 if backend.name != "reference" and dtype in REAL and n <= 256 else 3)
    assert grad[3].abs().max() <= torch.finfo(dtype).eps
    assert not any(part[exact].any() for part in (value, grad, slogdet(batch).sign))
    assert (log[exact] == -math.inf).all()
    assert inverse[exact].isnan().all()


@pytest.mark.usefixtures("cpu_backend", "without_unbounded_elimination")
@pytest.mark.parametrize("n", [40, 100, 260])
@pytest.mark.parametrize("dtype", [*REAL, torch.complex128])
def test_cofactors_of_a_zero_row_are_the_only_ones(dtype, n):
    matrix = well_conditioned(n, dtype=dtype)
    wide = matrix.to(torch.promote_types(dtype, torch.float64))
    expected = (torch.linalg.det(wide) * torch.linalg.inv(wide))[:, 3].conj()
    matrix[3] = 0
    grad = value_and_gradient(det, matrix)[1]
    bound = 8 * n * torch.finfo(dtype).eps * expected.abs().max()
    assert_close(grad[3].to(wide), expected, rtol=0, atol=bound)
    assert grad.any(1).tolist() == [row == 3 for row in range(n)]


@pytest.mark.usefixtures("cpu_backend")
@settings(max_examples=8)
@given(st.integers(0, 2**31), st.integers(2, 120), st.sampled_from(REAL))
def test_every_cofactor_of_a_trees_laplacian_is_one(seed, n, dtype):
    torch.manual_seed(seed)
    edges = torch.zeros(n - 1, n, dtype=dtype)
    for node in range(1, n):
        edges[node - 1, node], edges[node - 1, torch.randint(node, ())] = 1, -1
    grad = value_and_gradient(det, edges.T @ edges)[1]
    assert_close(grad, torch.ones_like(grad), rtol=n * n * torch.finfo(dtype).eps, atol=0)


@pytest.mark.usefixtures("cpu_backend")
@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("start", [0, 7, 62])
def test_a_wild_block_keeps_its_results_in_a_larger_matrix(kernel_backend, dtype, start):
    """The small matrices themselves are held to exact arithmetic elsewhere."""
    limits, n = torch.finfo(dtype), 66
    tolerance = {
        "rtol": 8 * n * limits.eps,
        "atol": 2 * limits.tiny * limits.eps,
        "equal_nan": True,
    }
    for block in wild_matrices(dtype):
        matrix, place = torch.eye(n, dtype=dtype), slice(start, start + len(block))
        matrix[place, place] = block
        for op in (det, logabsdet):
            (value, grad), expected = value_and_gradient(op, matrix), value_and_gradient(op, block)
            assert_close(grad[place, place], expected[1], **tolerance)
            slack = {"atol": 800 * limits.eps} if op is logabsdet else {}
            assert_close(value, expected[0], **tolerance | slack)
