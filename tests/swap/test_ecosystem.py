"""What people do with a model after the swap."""

from types import SimpleNamespace

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

from fusezoo.layers import FusedLayerNorm
from fusezoo.layers._swap import SwapError, swap
from fusezoo.recipes.callbacks import SwapLayers
from tests.swap.models import assert_matches_float64, build, kernels_run, main_output, twins

FAMILIES = ["gpt2", "bert", "llama", "encoder"]


class OneInput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input):
        return main_output(self.model(input))


def exportable(name):
    stock, swapped, inputs = twins(name, **({} if name == "encoder" else {"use_cache": False}))
    return OneInput(stock).eval(), OneInput(swapped).eval(), next(iter(inputs.values()))


@pytest.mark.parametrize("name", ["gpt2", "bert", "gemma"])
def test_save_pretrained_gives_an_ordinary_checkpoint(name, tmp_path):
    stock, swapped, inputs = twins(name)
    swapped.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(stock).__name__]
    assert torch.equal(loaded(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama"])
def test_generate(name):
    stock, swapped, inputs = twins(name)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    with kernels_run() as kernels:
        actual, expected = (m.generate(inputs["input_ids"], **options) for m in (swapped, stock))
    assert kernels["norm"] >= 15
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits)


def test_transformers_trainer(tmp_path):
    stock, swapped, inputs = twins("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    rows = [{key: value[index] for key, value in inputs.items()} for index in range(2)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, learning_rate=0.1, optim="sgd", use_cpu=True, report_to=[]
    )
    with kernels_run() as kernels:
        for model in (stock, swapped):
            transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert kernels["residual_norm"] == 6
    torch.testing.assert_close(swapped.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", FAMILIES)
def test_compile_in_one_graph(name):
    stock, swapped, input = exportable(name)
    torch.compiler.reset()
    swapped.compile(fullgraph=True, backend="aot_eager")
    with kernels_run() as kernels:
        assert_matches_float64(swapped, stock, {"input": input})
    assert sum(kernels.values()) >= 5


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torch_ops(name, strict):
    stock, swapped, input = exportable(name)
    program = torch.export.export(swapped, (input,), strict=strict)
    assert not any("fusezoo" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(input.flip(1)), stock(input.flip(1)))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_onnx(name):
    stock, swapped, input = exportable(name)
    program = torch.onnx.export(swapped, (input,), verbose=False, optimize=False)
    torch.testing.assert_close(program(input.flip(1))[0], stock(input.flip(1)))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_torch_func(name):
    stock, swapped, input = exportable(name)

    def gradients(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, (input,)).square().mean()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    torch.testing.assert_close(gradients(swapped), gradients(stock))


@pytest.fixture
def mesh(tmp_path):
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.parametrize("swap_first", [True, False])
def test_fsdp(mesh, swap_first):
    stock, inputs = build("gpt2")
    model, _ = build("gpt2")
    report = swap(model) if swap_first else None
    for module in (model.transformer.h[0].mlp.c_fc, *model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    if swap_first:
        with pytest.raises(SwapError, match="FSDPGPT2Block"):
            report.undo()
    else:
        assert "swap before sharding" in swap(model).skipped["transformer.h.0"]
    with kernels_run() as kernels:
        for each in (stock, model):
            each(**inputs).loss.backward()
    assert kernels.get("residual_norm") == (2 if swap_first else None)
    for sharded, whole in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad)


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        self.head = None

    def configure_model(self):
        self.head = self.head or nn.LayerNorm(4)

    def forward(self, input):
        return self.head(self.body(input))

    def training_step(self, batch):
        return self(batch)[:, 0].mean()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize("example", [None, torch.linspace(0, 1, 8).view(2, 4)], ids=["", "checked"])
def test_lightning_callback(stage, example):
    module, callback = Regressor(), SwapLayers(example_inputs=example)
    trainer = lightning.Trainer(
        max_steps=2,
        callbacks=[callback],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with kernels_run() as kernels:
        getattr(trainer, stage)(module, torch.utils.data.DataLoader(torch.randn(4, 4), 2))
    assert kernels["norm"] >= 4
    assert type(module.body[1]) is type(module.head) is FusedLayerNorm
    assert list(callback.report.swapped) == ["body.1", "head"]
    assert (callback.report.check is None) == (example is None)


def test_lightning_callback_swaps_ahead_of_sharding():
    module = Regressor()
    SwapLayers().setup(SimpleNamespace(strategy=ModelParallelStrategy()), module, "fit")
    assert type(module.body[1]) is FusedLayerNorm
