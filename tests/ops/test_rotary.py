"""Rotary positions on heads as models lay them out, and the module's angles."""

import itertools
import math

import pytest
import torch

from fusezoo import ops
from fusezoo.layers import RotaryEmbedding
from fusezoo.ops.rotary import leading_order, rotate
from tests.backends import FLOAT_DTYPES
from tests.harness import assert_rounded
from tests.ops.test_gates import copies

either_pairing = pytest.mark.parametrize("interleaved", [False, True])


def by_matrix(x, cos, sin, interleaved, per_feature=False):
    """Each row times its own rotation matrix, in float64."""
    width, pairs = x.shape[-1], cos.shape[-1] // (1 + per_feature)
    i = torch.arange(pairs)
    a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)
    at_a, at_b = (a, b) if per_feature else (i, i)
    cos, sin = cos.double().cpu(), sin.double().cpu()
    matrix = torch.eye(width, dtype=torch.float64).repeat(*x.shape[:-1], 1, 1)
    matrix[..., a, a], matrix[..., a, b] = cos[..., at_a], -sin[..., at_a]
    matrix[..., b, b], matrix[..., b, a] = cos[..., at_b], sin[..., at_b]
    return (matrix @ x.double().cpu().unsqueeze(-1)).squeeze(-1)


def check(backend, function, x, *arguments):
    x = x.detach().requires_grad_()
    wide = x.detach().double().requires_grad_()
    expected, grad = by_matrix(wide, *arguments), torch.randn_like(x)
    with backend.runs("rotary"):
        found = function(x)
        (found_grad,) = torch.autograd.grad(found, x, grad)
    assert found.dtype is x.dtype
    assert_rounded(found, expected.detach())
    assert_rounded(found_grad, torch.autograd.grad(expected, wide, grad.double().cpu())[0])


@either_pairing
@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_tables_of_any_dtype_and_width(interleaved, per_feature, dtype, backend):
    """`swap` passes a model's own tables, whose two columns for a pair need not be equal."""
    for (width, pairs), table_dtype in itertools.product(
        [(64, 32), (48, 16), (67, 33), (11, 3)], FLOAT_DTYPES
    ):
        x = torch.randn(2, 3, 2, width).to(backend.device, dtype).transpose(1, 2)
        tables = torch.rand(2, 2, 1, 3, pairs * (1 + per_feature)).to(backend.device, table_dtype)
        form = interleaved, per_feature
        order = leading_order(x)
        check(backend, lambda x: rotate(x, *tables, *form, False, order), x, *tables, *form)  # noqa: B023


@either_pairing
def test_any_order_of_dimensions_and_any_broadcast(interleaved, backend):
    for _ in range(25):
        rank = int(torch.randint(0, 7, ()))
        sizes, order = torch.randint(1, 4, (rank,)).tolist(), torch.randperm(rank).tolist()
        x = torch.randn(*sizes, 16, device=backend.device).permute(*order, -1)
        cos, sin = (
            torch.rand(*[size if torch.rand(()) < 0.6 else 1 for size in x.shape[skip:-1]], 8).to(x)
            for skip in torch.randint(0, rank + 1, (2,)).tolist()
        )
        turn = lambda x: ops.rotary(x, cos, sin, interleaved=interleaved)  # noqa: B023, E731
        check(backend, turn, x, cos, sin, interleaved)
        assert turn(x).movedim(list(range(rank)), order).is_contiguous()


def test_heads_of_a_joint_projection_are_not_copied(kernel_backend):
    joint = torch.randn(2, 5, 3, 4, 16, device=kernel_backend.device, requires_grad=True)
    key, tables = joint[:, :, 1].transpose(1, 2), torch.rand(2, 5, 16).to(joint.device)[..., :8]
    grad = torch.randn(key.shape, device=key.device)
    assert not copies(lambda: torch.autograd.grad(ops.rotary(key, *tables), key, grad))
    check(kernel_backend, lambda x: ops.rotary(x, *tables), key, *tables, False)
    (key_grad,) = torch.autograd.grad(ops.rotary(key, *tables), key, grad)
    assert key_grad.transpose(1, 2).is_contiguous()


def test_features_that_pass_through_keep_their_bits(backend):
    x = torch.tensor([[1, 2, math.inf, -0.0, 1e-45]], device=backend.device)
    found = ops.rotary(x, x.new_zeros(1), x.new_ones(1))
    assert found[0, :2].tolist() == [-2, 1]
    assert torch.equal(found[:, 2:].view(torch.int32), x[:, 2:].view(torch.int32))


@either_pairing
def test_tables_get_their_gradients(interleaved):
    shapes = (2, 3, 7), (3, 2), (2, 1, 2)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *t: ops.rotary(*t, interleaved=interleaved), inputs)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_angles_stay_exact_when_the_module_is_cast(dtype, backend):
    module = RotaryEmbedding(64).to(backend.device, dtype)
    x = torch.zeros(1, 64, device=backend.device, dtype=dtype)
    x[0, 4] = 1
    for position in (4095, 2**24 + 1):
        angle = position * 10000 ** (-8 / 64)
        with torch.autocast("cpu"), backend.runs("rotary"):
            found = module(x, torch.tensor([position]))
        assert_rounded(found[0, [4, 36]], [math.cos(angle), math.sin(angle)], torch.float32)
    assert module.cos_sin(torch.tensor(4095))[0][4].item() == pytest.approx(0.8159, abs=5e-5)
    assert not module.state_dict()


@either_pairing
def test_each_sequence_has_its_own_positions(interleaved):
    module = RotaryEmbedding(6, 500.0, interleaved=interleaved)
    positions = torch.tensor([[0, 1, 2], [7, 7, 100]])
    angles = positions.unsqueeze(-1) * 500 ** (-torch.arange(3, dtype=torch.float64) / 3)
    x = torch.randn(2, 2, 3, 8)  # as many heads as sequences
    expected = by_matrix(x, angles.cos().unsqueeze(1), angles.sin().unsqueeze(1), interleaved)
    assert_rounded(module(x, positions), expected)
    assert_rounded(module(x[:, 0], positions), expected[:, 0])
    assert_rounded(module(x)[0], expected[0])
    assert torch.equal(module(x, positions[1:]), module(x, positions[1]))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, positions), module(x, positions))
    assert torch.equal(torch.fx.symbolic_trace(module)(x, positions), module(x, positions))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, t: ops.rotary(x, x, x), ValueError, "cos must have one column for each pair"),
        (lambda x, t: ops.rotary(x, t, t[:2]), ValueError, r"sin must broadcast .* \(2, 3\)"),
        (lambda x, t: ops.rotary(x[0], t[None], t), ValueError, "cos must broadcast"),
        (lambda x, t: ops.rotary(x, t, t[:, :2]), ValueError, "sin must have the 4 columns"),
        (lambda x, t: ops.rotary(x, t.to("meta"), t), ValueError, "cos must be on the input's"),
        (lambda x, t: ops.rotary(x, t, 0.5), TypeError, "sin must be a Tensor"),
        (lambda x, t: ops.rotary(x.long(), t, t), TypeError, "input must be float16"),
        (lambda x, t: RotaryEmbedding(7), ValueError, "dim must be even, got 7"),
        (lambda x, t: RotaryEmbedding(8, 0), ValueError, "base must be positive"),
        (lambda x, t: RotaryEmbedding(16)(x), ValueError, r"D >= 16, got \(2, 3, 8\)"),
        (lambda x, t: RotaryEmbedding(8)(x, 5), TypeError, "positions must be a Tensor"),
        (lambda x, t: RotaryEmbedding(8)(x, t), ValueError, r"shape \(3,\) or \(2, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(2, 3, 8), torch.rand(3, 4))
