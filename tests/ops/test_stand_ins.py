"""Where a device has no kernel, ordinary training runs torch's own ops."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fusezoo import ops
from fusezoo.ops._core import native
from tests.backends import FLOAT_DTYPES
from tests.harness import (
    BY_NAME,
    as_tuple,
    deterministic_ops,
    every_op,
    leaves,
    oracle,
    run,
)


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.delitem(native.active, "cpu")
    before = native.kernel_calls()
    yield
    assert native.kernel_calls() == before


class _Ran(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.names.append(function.name())
        return function(*args, **kwargs or {})


def _stock_residual_norm(x, w, b):
    return functional.layer_norm(functional.dropout(x + b, 0.5) + x, (8,), w)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (
            lambda x, w, b: ops.layer_norm(x, 8, w, b),
            lambda x, w, b: torch.layer_norm(x, (8,), w, b),
        ),
        (lambda x, w, b: ops.rms_norm(x, 8, w), lambda x, w, b: torch.rms_norm(x, (8,), w)),
        (lambda x, w, b: ops.bias_gelu(x, b), lambda x, w, b: functional.gelu(x + b)),
        (lambda x, w, b: ops.dropout(x), lambda x, w, b: functional.dropout(x)),
        (lambda x, w, b: ops.residual_bias(x, x, b), lambda x, w, b: (x + x).add_(b)),
        (lambda x, w, b: ops.residual_norm(x, x, b, w, p=0.5)[0], _stock_residual_norm),
    ],
)
def test_a_step_runs_exactly_what_stock_runs(ours, stock):
    inputs = BY_NAME["layer_norm"].inputs((4, 8), torch.float32)
    grad = torch.randn(4, 8)

    def step(function):
        torch.manual_seed(0)
        with _Ran() as ran:
            output = function(*inputs)
            grads = torch.autograd.grad(output, inputs, grad, allow_unused=True)
        return ran.names, (output, grads)

    (names, results), (stock_names, stock_results) = step(ours), step(stock)
    assert names == stock_names
    torch.testing.assert_close(results, stock_results, rtol=0, atol=0)
    with native.forced_backend("reference"):
        assert step(ours)[0] != stock_names


@deterministic_ops
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("parameter_dtype", FLOAT_DTYPES, ids=str)
def test_parameters_of_any_dtype(op, dtype, parameter_dtype):
    inputs = op.inputs((5, 24), dtype, parameter_dtype=parameter_dtype)
    found, grads = run(op, inputs)
    outputs = [op.output_dtype(dtype)] * len(grads)
    assert [t.dtype for t in found] == outputs + [t.dtype for t in leaves(inputs)]
    for value, truth in zip(found, oracle(op, inputs, grads), strict=True):
        # torch's ops round after each step.
        atol = 8 * max(torch.finfo(t.dtype).eps for t in (inputs[0], value)) * truth.abs().max()
        torch.testing.assert_close(value.double(), truth, rtol=0, atol=atol)


@every_op
def test_derivatives_up_to_the_third(op):
    inputs = op.inputs((2, 4), torch.float64)

    def gradients(*tensors):
        loss = sum(output.sin().sum() for output in op(*tensors))
        return torch.autograd.grad(loss, leaves(tensors), create_graph=True)

    assert torch.autograd.gradcheck(op, inputs)
    assert torch.autograd.gradcheck(gradients, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradients, inputs, fast_mode=True)


def test_nested_forward_mode_takes_the_reference():
    def first(x0):
        return ops.layer_norm(torch.cat([x0[None], x0.new_tensor([2.0, 4.0])]), 3)[0]

    second = torch.func.jacfwd(torch.func.jacfwd(first))(torch.tensor(1.0, dtype=torch.float64))
    assert second.item() == pytest.approx(0.1964, abs=1e-4)  # torch's own gives 0.3818


@every_op
def test_in_place_changes_checkpointing_and_compilation(op):
    inputs = op.inputs((4, 9), torch.float32)
    grad = torch.randn_like(op(*inputs)[0])

    def gradients(function):
        torch.manual_seed(0)
        output = as_tuple(function(ops, *inputs))[0]
        # torch's attention saves its output, and that is all that a GPU has.
        doubled = output.mul_(2) if op.has_cuda_kernels else output * 2
        return torch.autograd.grad(doubled, leaves(inputs), grad)

    torch.compiler.reset()
    expected = gradients(op.call)
    recomputed = gradients(lambda *args: checkpoint(op.call, *args, use_reentrant=False))
    compiled = gradients(torch.compile(op.call, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close((recomputed, compiled), (expected, expected))


def test_a_tensor_alpha_and_a_wider_residual():
    x, residual = torch.ones(2, 3).bfloat16(), torch.full((2, 3), 257.0)
    alpha = torch.tensor(2.0, requires_grad=True)
    total = ops.residual_bias(x, residual, alpha=alpha)
    assert total.tolist() == [[515] * 3] * 2
    assert torch.autograd.grad(total.sum(), alpha)[0] == 6 * 257
