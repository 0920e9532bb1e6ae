import json
import math
import os
import subprocess
import sys
from importlib import resources

import pytest
import torch

from fusezoo.ops._core import native
from fusezoo.recipes.gpt.recipe import LanguageModel
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.launch import build_recipe
from fusezoo.recipes.train import compose
from tests.recipes.running import assert_identical, failure, resume, train


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fused"))


def test_run_folder(fused):
    assert fused.column("step") == list(range(1, 9))
    assert len(fused.column("val_loss")) == 2
    assert fused.column("wall_time") == sorted(fused.column("wall_time"))
    assert fused.config["layers"] == "fused"
    assert len((fused.path / "sample.txt").read_text(encoding="utf-8")) == 5
    summary = fused.summary
    assert (summary["format_version"], summary["status"], summary["steps"]) == (1, "completed", 8)
    assert summary["val_loss"] == fused.column("val_loss")[-1] < fused.column("train_loss")[0]
    assert summary["val_perplexity"] == pytest.approx(math.exp(summary["val_loss"]), rel=1e-5)
    assert summary["throughput"] > 0
    assert summary["peak_memory_bytes"] > 2**20


def test_fused_runs_kernels_and_follows_stock(fused, tmp_path):
    stock = train(tmp_path, "layers=stock", "optim=sgd")
    assert fused.losses == pytest.approx(stock.losses, abs=1e-5)
    assert (stock.summary["backend"], stock.summary["kernel_calls"]) == ("stock", {})
    assert fused.summary["backend"] == native.backend("cpu") != "reference"
    for kernel in ("norm", "gelu", "rotary", "attention", "cross_entropy_both", "momentum"):
        assert any(kernel in name for name in fused.summary["kernel_calls"])


def test_a_seed_decides_the_run(fused, tmp_path):
    assert_identical(train(tmp_path / "same", "seed=0"), fused)
    assert train(tmp_path / "other", "seed=1").losses[0] != fused.losses[0]


def test_accumulation_splits_the_batch(fused, tmp_path):
    run = train(tmp_path, "trainer.accumulate_grad_batches=2")
    assert run.losses == pytest.approx(fused.losses, abs=1e-5)


def test_compiled_run_follows_eager(tmp_path):
    small = ("model.depth=1", "trainer.max_steps=3")
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    compiled = train(tmp_path / "compiled", "compile=true", *small)
    assert graphs["unique_graphs"] == before + 1
    eager = train(tmp_path / "eager", *small)
    assert compiled.losses == pytest.approx(eager.losses, abs=1e-5)
    assert compiled.checkpoint["state_dict"].keys() == eager.checkpoint["state_dict"].keys()
    assert compiled.summary["kernel_calls"] == eager.summary["kernel_calls"]


def test_checkpoint_needs_no_pickle_and_loads_in_stock(fused):
    checkpoint = fused.checkpoint
    assert (checkpoint["format_version"], checkpoint["global_step"]) == (1, 8)
    assert checkpoint["hyper_parameters"]["config"] == fused.config
    assert len(checkpoint["vocabulary"]) == fused.summary["vocabulary_size"]
    path = fused.path / "checkpoints/last.ckpt"
    config = fused.config | {"layers": "stock"}
    stock = LanguageModel.load_from_checkpoint(path, weights_only=True, config=config)
    torch.testing.assert_close(stock.state_dict(), checkpoint["state_dict"], rtol=0, atol=0)


def test_tensorboard_has_every_step(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, "tensorboard=true")
    run = resume(tmp_path, "trainer.max_steps=10")
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.step for event in scalars] == list(range(1, 11))
    assert [event.value for event in scalars] == pytest.approx(run.column("train_loss"))


def test_progress_bar_and_sample_are_shown(tmp_path, capsys):
    run = train(tmp_path, "trainer.enable_progress_bar=true")
    shown = capsys.readouterr()
    assert "8/8" in shown.err
    assert (run.path / "sample.txt").read_text(encoding="utf-8") in shown.out


@pytest.mark.parametrize("name", ["lr=0.1,seed=2", "тест (1) 'é'", "007"])
def test_run_dir_may_have_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    train(name, "trainer.max_steps=1")
    assert resume(name, "trainer.max_steps=2").summary["steps"] == 2


def test_used_folder_is_kept_unless_asked(tmp_path, capsys):
    run = train(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = run.files
    assert "already holds a run" in failure(capsys, train, tmp_path)
    assert "model.width" in failure(capsys, train, tmp_path, "overwrite=true", "model.width=15")
    assert run.files == before
    train(tmp_path, "overwrite=true", "trainer.max_steps=2")
    assert run.column("step") == [1, 2]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_overwriting_leaves_no_result_of_the_old_run(tmp_path, capsys, text):
    settings = ("data.tokenizer=bpe", "callbacks=best_checkpoint", "loggers=csv")
    train(tmp_path, text, *settings, "trainer.max_steps=1")
    results = ["sample.txt", "tokenizer.json", "checkpoints/best.ckpt", "lightning_logs/version_0"]
    assert all((tmp_path / name).exists() for name in results)
    (tmp_path / "checkpoints/mine.ckpt").touch()
    failure(capsys, train, tmp_path, "overwrite=true", "optim.lr=1e30", code=1)
    assert [name for name in results if (tmp_path / name).exists()] == []
    assert (tmp_path / "checkpoints/mine.ckpt").exists()


def test_foreign_folder_is_left_alone(tmp_path, capsys):
    (tmp_path / "metrics.csv").write_text("mine")
    assert "not empty" in failure(capsys, train, tmp_path)
    assert "Not a directory" in failure(capsys, train, tmp_path / "metrics.csv")
    assert os.listdir(tmp_path) == ["metrics.csv"]


def test_folder_in_use_is_refused(tmp_path, capsys):
    with RunFolder(tmp_path).locked():
        assert "in use" in failure(capsys, train, tmp_path, "overwrite=true")


def _options(group):
    folder = resources.files("fusezoo.configs") / group
    return [f"{group}={file.name.removesuffix('.yaml')}" for file in folder.iterdir()]


_GROUPS = ("experiment", "model", "optim", "trainer", "data")


@pytest.mark.parametrize("choice", sorted(option for g in _GROUPS for option in _options(g)))
def test_every_config_builds(choice, request):
    local = []
    if choice in ("experiment=finetune", "model=pretrained"):
        folder = request.getfixturevalue("pretrained")
        local = [f"model.name={folder}", f"data.tokenizer={folder}", "model.context=16"]
        local += [f"data.path={__file__}"]
    config = compose(choice, *local)
    json.dumps(config)
    if "data" in config:
        config["data"]["url"] = None
    groups = build_recipe(config).configure_optimizers().param_groups
    assert all(type(group) is dict and group["lr"] == config["optim"]["lr"] for group in groups)


def test_nanogpt_is_the_published_setting():
    config = compose("experiment=nanogpt")
    assert config["data"]["url"].endswith("tinyshakespeare/input.txt")
    assert (config["data"]["batch_size"], config["data"]["val_fraction"]) == (12, 0.1)
    assert config["trainer"]["max_steps"] == 2000
    assert config["schedule"] == {"warmup_steps": 100, "final_fraction": 0.1}
    config["data"]["url"] = None
    recipe = build_recipe(config)
    model, optimizer = recipe.model, recipe.configure_optimizers()
    assert model.head.weight is model.embedding.weight
    # 4 blocks of 12 square matrices, 64 positions and 9 norms without biases.
    rest = sum(p.numel() for p in model.parameters()) - model.head.weight.numel()
    assert rest == 4 * 12 * 128**2 + 64 * 128 + 9 * 128
    assert model.blocks[0].qkv.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert model.blocks[0].mlp_out.weight.std().item() == pytest.approx(0.02 / 8**0.5, rel=0.05)
    assert type(optimizer) is torch.optim.AdamW
    settings = [(g["lr"], tuple(g["betas"]), g["weight_decay"]) for g in optimizer.param_groups]
    assert settings == [(1e-3, (0.9, 0.99), 0.1), (1e-3, (0.9, 0.99), 0.0)]


def test_command_line_starts_without_torch():
    check = "import sys, fusezoo.recipes.train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
