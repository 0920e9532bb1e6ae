"""Tracers and converters see stock's behaviour, or say what to do."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.ao import quantization
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fusezoo.layers import swap
from tests.swap import norms
from tests.swap.blocks import PostNorm
from tests.swap.models import assert_matches_float64, kernels_run, randomize_vectors, twins
from tests.swap.norms import WIDTH

LEAVES = {
    "dropout": lambda: nn.Dropout(1e-12),
    "gelu": nn.GELU,
    "layer": lambda: nn.LayerNorm(WIDTH),
    "rms": lambda: nn.RMSNorm(WIDTH),
    "llama": lambda: LlamaRMSNorm(WIDTH),
    "functional": norms.FunctionalLayerNorm,
}
LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2),
    "rows moved": lambda x: x.transpose(2, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x.transpose(1, 2)[:, ::2],
}


def pair(stock):
    swapped = copy.deepcopy(randomize_vectors(stock))
    assert swap(swapped).swapped
    return stock, swapped


@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_layer_keeps_stocks_strides(leaf, compiled):
    stock, swapped = pair(LEAVES[leaf]())
    torch.compiler.reset()
    if compiled:
        swapped.compile(backend="aot_eager", fullgraph=True, dynamic=False)
    for name, lay_out in LAYOUTS.items():
        input = lay_out(torch.randn(2, WIDTH, WIDTH, WIDTH))
        actual, expected = swapped(input), stock(input)
        assert actual.stride() == expected.stride(), name
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_block_keeps_stocks_strides(compiled):
    stock, swapped, _ = twins("pre-norm-encoder")
    torch.compiler.reset()
    if compiled:
        swapped.compile(backend="aot_eager", fullgraph=True)
    input = torch.randn(7, 2, 32).transpose(0, 1)
    assert swapped(input).stride() == stock(input).stride() == input.stride()
    assert_matches_float64(swapped, stock, {"src": input})


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_and_checkpointed_gpt2_trains_in_one_graph(reentrant):
    tiny = {"attn_pdrop": 1e-12, "resid_pdrop": 1e-12, "embd_pdrop": 0}
    stock, swapped, inputs = twins("gpt2", use_cache=False, **tiny)
    swapped.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    swapped.disable_input_require_grads()
    torch.compiler.reset()
    swapped.transformer.compile(backend="aot_eager", fullgraph=True)
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock.train(), inputs)
    assert kernels["residual_norm"] >= 2


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.leaves = nn.Sequential(*(build() for build in LEAVES.values()), norms.TorchNorm())
        self.dropout = nn.Dropout(0.5)
        self.block = PostNorm()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24)

    def forward(self, x):
        return self.layer(self.block(self.dropout(self.leaves(x)), x))


def steps(graph_module):
    return [(node.op, node.target) for node in graph_module.graph.nodes]


def test_fx_gives_stocks_graph():
    stock, swapped = pair(Everything())
    traced = fx.symbolic_trace(swapped)
    assert steps(traced) == steps(fx.symbolic_trace(stock))
    input = torch.randn(3, 2, WIDTH)
    with kernels_run() as kernels:
        assert not torch.equal(traced(input), traced(input))
    assert kernels["norm"]
    torch.testing.assert_close(traced.eval()(input), stock.eval()(input))


def test_fx_takes_a_swapped_root():
    for stock, swapped in map(pair, [*(build() for build in LEAVES.values()), PostNorm()]):
        assert steps(fx.symbolic_trace(swapped)) == steps(fx.symbolic_trace(stock))


def test_fx_runs_a_hook_once_and_follows_eval():
    stock, swapped = pair(nn.Sequential(nn.Dropout()))
    for model in (stock, swapped):
        model[0].register_forward_hook(lambda module, args, output: output + 1)
    assert fx.symbolic_trace(swapped).eval()(torch.ones(9)).tolist() == [2] * 9


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("leaf", LEAVES)
def test_torchscript_says_to_undo(leaf):
    with pytest.raises(TypeError, match=r"undo\(\)"):
        torch.jit.script(pair(nn.Sequential(LEAVES[leaf]()))[1])


def quantized(model, input):
    model.eval().qconfig = quantization.default_qconfig
    prepared = quantization.prepare(model)
    prepared(input)
    return quantization.convert(prepared)(input)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("leaf", ["layer", "gelu", "dropout"])
def test_static_quantization_works_or_says_to_undo(leaf):
    layers = nn.Linear(WIDTH, WIDTH), LEAVES[leaf]()
    stock = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    swapped, input = copy.deepcopy(stock), torch.randn(4, WIDTH)
    report = swap(swapped)
    if leaf == "layer":
        with pytest.raises(TypeError, match=r"undo\(\)"):
            quantized(swapped, input)
        report.undo()
    assert torch.equal(quantized(swapped, input), quantized(stock, input))
