"""Higher derivatives of det and slogdet, in every mode, against the Leibniz polynomial."""

from functools import reduce
from itertools import product

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from fusezoo.ops.det import det, slogdet
from tests.ops.exact_det import leibniz_det, of_rank, value_and_gradient
from tests.ops.test_det import both_ops, logabsdet, well_conditioned

DOUBLE = [torch.float64, torch.complex128]
ORACLES = {det: leibniz_det, logabsdet: lambda input: leibniz_det(input).abs().log()}


def derivative(function, modes):
    return reduce(lambda inner, mode: mode(inner), modes, function)


def check_gradients(function, input):
    input = input.detach().requires_grad_()
    assert gradcheck(function, input, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, input, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("dtype", DOUBLE)
@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_gradcheck_of_det_at_every_rank(dtype, rank):
    check_gradients(det, of_rank(rank, 3, dtype))


@pytest.mark.parametrize("dtype", DOUBLE)
def test_gradcheck_of_slogdet(dtype):
    check_gradients(lambda input: tuple(slogdet(input)), well_conditioned(2, 2, dtype=dtype))


@both_ops
def test_double_backward_stays_on_the_kernels(backend, op):
    input = well_conditioned(3, 4, dtype=torch.float64).to(backend.device).requires_grad_()
    direction = torch.randn_like(input)

    def second_derivative(function):
        (first,) = torch.autograd.grad(function(input).square().sum(), input, create_graph=True)
        return torch.autograd.grad(first, input, direction)

    with backend.runs("det_forward", "det_backward"):
        assert_close(second_derivative(op), second_derivative(ORACLES[op]))


@pytest.mark.parametrize("modes", list(product([jacfwd, jacrev], repeat=2)))
def test_hessians_of_det_at_every_rank_under_vmap(backend, modes):
    special = [torch.eye(4), torch.tensor([5.0, 0, 0, 0]).diag(), torch.ones(3).diag(1)]
    batch = torch.stack([*special, *(of_rank(rank, 4) for rank in range(5))])
    if backend.name == "emulator":
        batch = batch[-3:, 1:, 1:]
    result = vmap(derivative(det, modes))(batch.to(backend.device))
    assert_close(result.cpu(), vmap(hessian(leibniz_det))(batch), rtol=1e-10, atol=1e-10)


@both_ops
@pytest.mark.parametrize("modes", list(product([jacfwd, jacrev], repeat=3)))
def test_third_derivatives(modes, op):
    ranks = [0, 1, 2] if op is det else []
    batch = torch.stack([well_conditioned(3, dtype=torch.float64), *(of_rank(r, 3) for r in ranks)])
    expected = vmap(derivative(ORACLES[op], [jacrev] * 3))(batch)
    assert_close(vmap(derivative(op, modes))(batch), expected)


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
def test_fifth_derivative_along_a_line_through_zero(mode):
    direction = well_conditioned(5, dtype=torch.float64)
    result = derivative(lambda t: det(t * direction), [mode] * 5)(direction.new_zeros(()))
    assert_close(result, 120 * leibniz_det(direction))


def test_nested_forward_mode():
    matrix = torch.tensor([[2.0, 1], [1, 3]], dtype=torch.float64)
    assert jacfwd(jacfwd(det))(matrix)[0, 0, 0, 0] == 0
    assert jacfwd(jacfwd(logabsdet))(matrix)[0, 0, 0, 0].item() == pytest.approx(-0.36, abs=1e-15)


def test_hessian_of_logabsdet_has_its_closed_form():
    batch = well_conditioned(3, 6, dtype=torch.float64)
    inverse = torch.linalg.inv(batch)
    expected = -torch.einsum("bjk,bli->bijkl", inverse, inverse)
    assert_close(vmap(hessian(logabsdet))(batch), expected)
    assert_close(vmap(hessian(logabsdet), in_dims=2)(batch.movedim(0, 2)), expected)
    with torch.autocast("cpu"):
        assert_close(vmap(hessian(logabsdet))(batch.float()), expected.float())


@pytest.mark.parametrize("size", [1e200, 1e-200, 0.0])
def test_hessian_of_det_at_any_scale(size):
    identity = torch.eye(2, dtype=torch.float64)
    assert_close(hessian(det)(size * identity), hessian(leibniz_det)(identity))
    assert_close(jacfwd(det)(size * identity), size * identity, rtol=1e-15, atol=0)


@pytest.mark.parametrize("n", [17, 70])
@pytest.mark.parametrize("last", [(1, 1), (1, 1e-13), (1, 0), (0, 0)])
def test_hessian_product_of_a_larger_det(last, n):
    """At a diagonal matrix it has a closed form, and a rotation carries that along."""
    sizes = torch.cat([torch.rand(n - 2) + 0.5, torch.tensor(last)]).double()
    direction = torch.randn(n, n, dtype=torch.float64)
    apart = ~torch.eye(n, dtype=torch.bool)
    others = torch.where(apart[:, None] & apart, sizes, 1).prod(-1) * apart
    expected = (others @ direction.diagonal()).diag() - others * direction.T

    rotation = torch.linalg.qr(torch.randn_like(direction)).Q
    matrix, direction, expected = (
        rotation @ part @ rotation.T for part in (sizes.diag(), direction, expected)
    )
    result = jvp(grad(det), (matrix,), (direction,))[1]
    assert_close(result, expected, rtol=0, atol=1e-11 * expected.abs().max().item())


@pytest.mark.parametrize("modes", list(product([jacfwd, jacrev], repeat=2)))
def test_unused_singular_matrix_leaves_the_others_a_finite_hessian(modes):
    batch = torch.stack([torch.ones(2, 2), well_conditioned(2)]).double()
    result = derivative(lambda input: logabsdet(input)[1], modes)(batch)
    assert_close(result, hessian(lambda input: ORACLES[logabsdet](input[1]))(batch))


def test_zero_convention_holds_in_forward_mode():
    batch = torch.tensor([[[1.0, 2], [2, 4]], [[2, 0], [0, 4]]])
    result = vmap(jacfwd(lambda input: det(input, singular_grad="zero")))(batch)
    assert result.tolist() == [[[0, 0], [0, 0]], [[4, 0], [0, 2]]]


@both_ops
def test_vmap_over_a_plain_backward_pass(op):
    input = well_conditioned(3).requires_grad_()
    value, weights = op(input), torch.randn(4)
    result = vmap(lambda weight: torch.autograd.grad(value, input, weight, retain_graph=True)[0])
    assert_close(result(weights), weights[:, None, None] * value_and_gradient(op, input)[1])


@both_ops
def test_transforms_compile(op):
    torch.compiler.reset()
    batch = well_conditioned(2, 3, dtype=torch.float64)
    compiled = torch.compile(vmap(hessian(op)), backend="aot_eager", fullgraph=True)
    assert_close(compiled(batch), vmap(hessian(ORACLES[op]))(batch))
