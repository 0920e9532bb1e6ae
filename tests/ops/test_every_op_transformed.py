"""Every op under higher derivatives, torch.func, checkpointing, compilation and export."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fusezoo import ops
from fusezoo.ops._core import native
from tests.backends import Backend
from tests.entries.entry import SEED
from tests.entries.rows import GELU, NORM, SUM, SUM_NORM
from tests.harness import (
    BY_NAME,
    deterministic_ops,
    every_op,
    leaves,
    ops_where,
    run,
)


@every_op
def test_first_and_second_derivatives_in_both_modes(op):
    inputs = op.inputs((2, 4), torch.float64)
    assert torch.autograd.gradcheck(op, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(op, inputs, check_fwd_over_rev=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, inputs)


def test_second_derivatives_with_a_shared_weight():
    def twice(x, w):
        normalized, total = ops.residual_norm(ops.layer_norm(x, 3, w), x, w, w, w)
        return ops.bias_gelu(normalized * total, w)

    inputs = BY_NAME["rms_norm"].inputs((2, 3), torch.float64)
    grad = torch.randn(2, 3, dtype=torch.float64)
    expected = torch.autograd.grad(twice(*inputs), inputs, grad)
    found = torch.autograd.grad(twice(*inputs), inputs, grad, create_graph=True)
    torch.testing.assert_close(found, expected)
    assert torch.autograd.gradgradcheck(twice, inputs)


@deterministic_ops
def test_vmap_and_jacobians(op):
    x, *rest = op.inputs((2, 5), torch.float64)

    def first(x):
        return op(x, *rest)[0]

    batch = torch.stack([op.inputs((2, 5), torch.float64)[0].detach() for _ in range(3)])
    torch.testing.assert_close(torch.vmap(first)(batch), torch.stack([first(b) for b in batch]))
    from_kernels = torch.autograd.functional.jacobian(first, x)
    torch.testing.assert_close(torch.func.jacfwd(first)(x), from_kernels)
    torch.testing.assert_close(torch.func.jacrev(first)(x), from_kernels)

    y = first(x)
    rows = torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])
    basis = torch.eye(y.numel(), dtype=torch.float64).view(-1, *y.shape)
    torch.testing.assert_close(rows(basis).view_as(from_kernels), from_kernels)


@every_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(op, reentrant, backend):
    inputs = op.inputs((4, 40), torch.float32, backend.device)
    expected, grads = run(op, inputs)
    torch.manual_seed(SEED)
    outputs = checkpoint(op.call, ops, *inputs, use_reentrant=reentrant)
    torch.rand(3, device=backend.device)
    torch.autograd.backward(outputs, grads)
    assert all(map(torch.equal, [t.grad for t in leaves(inputs)], expected[len(grads) :]))


@every_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_full_graph_compilation_runs_the_kernels(op, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    inputs = op.inputs((4, 40), torch.float32)
    expected, grads = run(op, inputs)
    torch.manual_seed(SEED)
    with Backend(native.backend()).runs(*op.kernels):
        assert all(map(torch.equal, run(compiled, inputs, grads)[0], expected))


def test_inductor_runs_the_kernels_and_follows_the_seed():
    def block(x, w, b, alpha):
        hidden = ops.bias_gelu(ops.layer_norm(x, 40, w), b)
        hidden, total = ops.residual_norm(hidden, x, None, w, b)
        hidden = ops.residual_bias(ops.rms_norm(hidden, 40), total, b, alpha=alpha)
        return ops.residual_norm(hidden, x, b)[0], ops.dropout(x, 0.5), ops.dropout(x, 0.5)

    inputs = [
        *BY_NAME["layer_norm"].inputs((8, 40), torch.float32),
        torch.rand(()).requires_grad_(),
    ]
    compiled = torch.compile(block, fullgraph=True)
    grad = torch.randn(8, 40)
    with Backend(native.backend()).runs(*NORM, *GELU, *SUM, *SUM_NORM, *BY_NAME["dropout"].kernels):
        torch.manual_seed(1)
        y, first, second = compiled(*inputs)
        found = torch.autograd.grad(y, inputs, grad)
    torch.testing.assert_close(found, torch.autograd.grad(block(*inputs)[0], inputs, grad))
    assert not torch.equal(first, second)
    assert not torch.equal(compiled(*inputs)[1], first)
    torch.manual_seed(1)
    assert torch.equal(compiled(*inputs)[1], first)


@deterministic_ops
def test_transforms_inside_compilation(op):
    torch.compiler.reset()
    x, *rest = (t.detach() for t in op.inputs((2, 5), torch.float64))

    def slope(x):
        return torch.func.jvp(lambda x: op(x, *rest)[0], (x,), (x.cos(),))[1]

    torch.testing.assert_close(torch.compile(slope, backend="aot_eager")(x), slope(x))


@deterministic_ops
@pytest.mark.parametrize("strict", [False, True])
def test_exported_graph_needs_no_fusezoo(op, strict):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return op(*tensors)

    inputs = tuple(t.detach() for t in op.inputs((4, 9), torch.float32))
    program = torch.export.export(Module(), inputs, strict=strict)
    assert not any("fusezoo" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(*inputs), op(*inputs))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fusezoo":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


@every_op
def test_opcheck_of_every_call(op):
    with _Recorder() as recorder, Backend(native.backend()).runs(*op.kernels):
        run(op, op.inputs((3, 9), torch.bfloat16, parameter_dtype=torch.float32))
    # A scratch tensor is uninitialised, so two calls would differ.
    recorder.calls = [call for call in recorder.calls if "scratch" not in call[0].name()]
    assert len({function for function, _ in recorder.calls}) == len(op.kernels)
    for function, args in recorder.calls:
        torch.library.opcheck(function, [a.detach() if torch.is_tensor(a) else a for a in args])


@every_op
def test_meta_tensors(op):
    inputs = op.inputs((4, 9), torch.float16, "meta")
    found, _ = run(op, inputs)
    expected = run(op, op.inputs((4, 9), torch.float16))[0]
    assert all(tensor.is_meta for tensor in found)
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]


@ops_where(lambda op: not op.follows_autocast)
def test_autocast_on_a_cpu_changes_no_value(op):
    for dtype in (torch.float32, torch.bfloat16):
        inputs = op.inputs((4, 9), dtype, parameter_dtype=torch.float32)
        expected, grads = run(op, inputs)
        with torch.autocast("cpu", torch.bfloat16):
            found = run(op, inputs, grads)[0]
        if op.float32_under_autocast:
            assert found[0].dtype is torch.float32
            found[0] = found[0].to(expected[0].dtype)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
