"""A run resumes from what it stored, whatever has become of the YAML files since."""

import dataclasses
import json
import shutil
import sys
from importlib import resources
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusezoo._atomic import replace_text
from fusezoo.recipes import train as program
from fusezoo.recipes.gpt.model import GPTSettings
from fusezoo.recipes.run import folder, stored_config
from fusezoo.recipes.settings import literal
from tests.recipes.faults import FAULTY, fault
from tests.recipes.running import DOCUMENTS, Run, assert_identical, command, failure, resume, train


@pytest.fixture
def older_configs(tmp_path, monkeypatch):
    """Gives a context in which fusezoo-train reads edited copies of its YAML files."""

    def edit(*changes):
        copy = shutil.copytree(resources.files("fusezoo.configs"), tmp_path / "older_configs")
        for name, today, then in changes:
            assert today in (copy / name).read_text()
            (copy / name).write_text((copy / name).read_text().replace(today, then))
        monkeypatch.syspath_prepend(tmp_path)
        return mock.patch.object(program, "_CONFIGS", copy.name)

    yield edit
    sys.modules.pop("older_configs", None)


def stop(path, *overrides):
    with fault("SIGTERM", step=3), pytest.raises(SystemExit, match="143"):
        train(path, FAULTY, *overrides)
    return Run(path)


def unbroken(tmp_path, *overrides):
    return train(tmp_path / "unbroken", FAULTY, *overrides)


OLDER = [
    ("optim/adamw.yaml", "lr: 1e-3", "lr: 5e-3"),
    ("optim/adamw.yaml", "eps: 1e-8", ""),
    ("model/gpt.yaml", "norm: layer", "norm: rms"),
    ("model/gpt.yaml", "attention_dropout: 0.0", ""),
]


@pytest.mark.parametrize("way", ["plainly", "by the same command", "without config.yaml"])
def test_old_defaults_stay_and_new_keys_take_theirs(older_configs, tmp_path, capsys, way):
    with older_configs(*OLDER):
        run = stop(tmp_path / "run", "optim=adamw")
    assert "eps" not in run.config["optim"]
    if way == "without config.yaml":
        (run.path / "config.yaml").unlink()
    if way == "by the same command":
        train(run.path, FAULTY, "optim=adamw", "resume=true")
    else:
        resume(run.path)
    assert "changing" not in capsys.readouterr().out
    twin = unbroken(tmp_path, "optim=adamw", "optim.lr=5e-3", "model.norm=rms")
    assert_identical(run, twin)
    assert run.config | {"run_dir": 0, "resume": 0} == twin.config | {"run_dir": 0, "resume": 0}


def test_a_run_from_before_jsonl_and_fused_attention_goes_on_as_it_began(older_configs, tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    settings = (f"data.path={path}", "model.attention_dropout=0.2")
    lacking = [("data/pydoc.yaml", f"{key}:", "#") for key in ("_target_", "field", "tokenizer")]
    lacking += [("model/gpt.yaml", f"{key}:", "#") for key in ("_target_", "attention_masks")]
    with older_configs(*lacking):
        run = stop(tmp_path / "run", *settings)
    twin = unbroken(tmp_path, *settings, "data.field=null", "model.attention_masks=torch")
    assert_identical(resume(run.path), twin)
    assert "{" in run.checkpoint["vocabulary"]
    assert "attention_backward" not in run.summary["kernel_calls"]


def test_a_key_that_the_code_now_requires_takes_its_default(tmp_path):
    run = stop(tmp_path / "run")
    checkpoint = run.checkpoint
    config = checkpoint["hyper_parameters"]["config"]
    del config["tensorboard"], config["trainer"]["deterministic"], config["data"]["val_fraction"]
    torch.save(checkpoint, run.path / "checkpoints/last.ckpt")
    (run.path / "config.yaml").unlink()
    assert_identical(resume(run.path), unbroken(tmp_path))


def test_giving_a_new_key_another_value_is_a_change(older_configs, tmp_path, capsys):
    with older_configs(("model/gpt.yaml", "init: torch", "#")):
        run = stop(tmp_path / "run")
    assert "model.init from torch to gpt2" in failure(capsys, resume, run.path, "model.init=gpt2")
    assert resume(run.path, "model.init=torch").summary["status"] == "completed"


def test_a_key_that_was_added_by_hand_may_have_come_into_the_yaml(older_configs, tmp_path):
    with older_configs(("optim/momentum.yaml", "nesterov: true", "")):
        run = stop(tmp_path / "run", "+optim.nesterov=false", "~optim.max_grad_norm")
    twin = unbroken(tmp_path, "optim.nesterov=false", "optim.max_grad_norm=null")
    assert_identical(resume(run.path), twin)
    assert "max_grad_norm" not in run.config["optim"]


def test_another_group_changes_only_what_sets_it_apart(older_configs, tmp_path, capsys):
    with older_configs(("trainer/single.yaml", "deterministic: true", "deterministic: false")):
        run = stop(tmp_path / "run", "overwrite=true")
    resume(run.path, "trainer=ddp", "trainer.devices=1")
    assert [line for line in capsys.readouterr().out.splitlines() if "changing" in line] == [
        "changing trainer.devices from auto to 1",
        "changing trainer.strategy from single to ddp",
    ]
    assert not torch.distributed.is_initialized()


def test_a_crash_between_two_writes_loses_no_change(tmp_path, capsys):
    def crash(path, text):
        if path.name == "config.yaml":
            raise OSError("the disk is gone")
        replace_text(path, text)

    run, change = stop(tmp_path), ("trainer=ddp", "trainer.devices=1")
    with mock.patch.object(folder, "replace_text", crash):
        failure(capsys, resume, run.path, *change)
    assert resume(run.path, *change).config["trainer"]["strategy"] == "ddp"


def test_a_key_of_the_runs_own_groups_needs_no_group(tmp_path, capsys):
    run = stop(tmp_path, "optim=adamw")
    assert "did you mean optim.eps?" in failure(capsys, resume, run.path, "optim.epss=0.5")
    assert "did you mean model.depth?" in failure(capsys, resume, run.path, "modle.depth=1")
    assert resume(run.path, "optim.eps=0.5").config["optim"]["eps"] == 0.5


@pytest.mark.parametrize("base", ["gpt", "fermions"])
def test_a_run_needs_its_config_dir_no_more(tmp_path, capsys, base):
    files = {
        "experiment/mine.yaml": f"# @package _global_\ndefaults: [{base}, _self_]\nseed: 7\n",
        "optim/mine.yaml": "_target_: torch.optim.Adagrad\nlr: 0.01\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    small = ["model.depth=1", "model.width=8", "trainer.accelerator=cpu", "trainer.max_steps=2"]
    small += ["sample.length=1", "data.val_tokens=1"] if base == "gpt" else ["sampler.walkers=4"]
    small += [] if base == "gpt" else ["sampler.measurements=2", "sampler.burn_in=2"]
    run = Run(tmp_path / "run")
    command(
        f"run_dir={run.path}", "experiment=mine", "optim=mine", *small, f"--config-dir={tmp_path}"
    )
    expected = run.config | {"resume": True}
    expected["trainer"]["max_steps"] = 3
    assert "add its --config-dir" in failure(capsys, resume, run.path, "trainer=ddp")
    assert resume(run.path, "trainer.max_steps=3").config == expected
    assert run.summary["steps"] == 3


@given(st.text(alphabet="\\${}a:'", max_size=8))
def test_stored_text_stays_text(text):
    config = {"data": {"path": text, "paths": [text]}}
    assert stored_config._changed(literal(config), {}) == config


def test_the_defaults_of_the_model_are_those_of_the_yaml():
    assert dataclasses.asdict(GPTSettings(attention_masks="fused")) == program.compose()["model"]
