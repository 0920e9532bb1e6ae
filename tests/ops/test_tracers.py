"""What torch.compile, torch.export, torch.fx and quantization see of the ops."""

import pickle

import pytest
import torch
from torch.nn import functional

from fusezoo import ops
from fusezoo.ops._core import native
from tests.backends import Backend
from tests.harness import (
    every_op,
    ops_where,
    run,
)

LAYOUTS = [
    lambda x: x.transpose(1, 2),
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.permute(3, 0, 2, 1)[:, :, 1:],
    lambda x: x[..., ::2],
    lambda x: x[:, :1].expand(x.shape).transpose(0, 3),
]


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (ops.dropout, functional.dropout),
        (ops.bias_gelu, functional.gelu),
        (lambda x: ops.layer_norm(x, x.shape[-1]), lambda x: torch.layer_norm(x, x.shape[-1:])),
    ],
    ids=["dropout", "gelu", "layer_norm"],
)
@pytest.mark.parametrize("mode", ["eager", "static", "dynamic", "export"])
def test_strides_are_stocks(ours, stock, mode):
    class Module(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    for layout in LAYOUTS:
        torch.compiler.reset()
        x = layout(torch.randn(2, 3, 4, 6)).requires_grad_()
        if mode == "export":
            assert torch.export.export(Module(), (x,)).module()(x).stride() == stock(x).stride()
            continue
        options = {"fullgraph": True, "dynamic": mode == "dynamic", "backend": "aot_eager"}
        function = ours if mode == "eager" else torch.compile(ours, **options)
        torch.manual_seed(0)
        found = function(x)
        torch.manual_seed(0)
        assert torch.equal(found, ours(x))
        assert found.stride() == stock(x).stride()


def test_a_row_count_that_depends_on_data_compiles():
    def selected(x):
        return ops.dropout(ops.bias_gelu(x[x[:, 0] > 0]))

    x = torch.randn(9, 4, requires_grad=True)
    assert len(torch.compile(selected, fullgraph=True, backend="aot_eager")(x)) == len(selected(x))


@ops_where(lambda op: len(op.data + op.parameters) > 1 and not op.dims)
def test_one_tensor_in_every_place_compiles(op):
    def repeated(x):
        return op(*[x] * (len(op.data + op.parameters)))

    torch.compiler.reset()
    inputs = op.inputs((8,), torch.float32)[:1]
    expected, grads = run(repeated, inputs)
    compiled = torch.compile(repeated, fullgraph=True, backend="aot_eager")
    torch.manual_seed(7)
    with Backend(native.backend()).runs(*op.kernels):
        torch.testing.assert_close(run(compiled, inputs, grads)[0], expected)


@every_op
def test_fx_records_one_node_that_runs_the_kernels(op):
    inputs = op.inputs((4, 9), torch.float32)
    traced = torch.fx.symbolic_trace(
        lambda given: op.call(ops, *(given[i] for i in range(len(inputs))))
    )
    assert (
        sum("fusezoo" in str(getattr(n.target, "__module__", "")) for n in traced.graph.nodes) == 1
    )
    expected, grads = run(op, inputs)
    traced = pickle.loads(pickle.dumps(traced))
    torch.manual_seed(7)
    with Backend(native.backend()).runs(*op.kernels):
        found = run(lambda *tensors: traced(tensors), inputs, grads)[0]
    assert all(map(torch.equal, found, expected))


def test_fx_traces_determinants_and_a_constant_input():
    constant = torch.randn(3, 3)

    def function(weight):
        matrix = ops.rms_norm(constant, 3, weight)
        return ops.det(matrix, singular_grad="zero") + ops.slogdet(matrix).logabsdet

    weight = torch.randn(3)
    assert torch.fx.symbolic_trace(function)(weight) == function(weight)


@every_op
@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_quantized_input_names_the_way_out(op):
    x, *others = op.inputs((4, 9), torch.float32)
    with pytest.raises(TypeError, match=r" is quantized \(torch.quint8\).*undo\(\)"):
        op(torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.quint8), *others)


def test_a_constant_0d_tensor_serves_as_a_number():
    x = torch.randn(4, 9)
    assert torch.equal(ops.layer_norm(x, 9, eps=torch.tensor(0.5)), ops.layer_norm(x, 9, eps=0.5))
    assert not ops.dropout(x, torch.tensor(1.0)).any()
    with pytest.raises(TypeError, match="eps must be a number"):
        ops.layer_norm(x, 9, eps=torch.tensor(0.5, requires_grad=True))
