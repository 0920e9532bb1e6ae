"""Run folders of each release are compared, resumed and loaded."""

import shutil
import subprocess
import sys

import pytest
import torch

from fusezoo.recipes.compare.cli import main as compare
from fusezoo.recipes.gpt.model import GPT, GPTSettings
from fusezoo.recipes.sample import main as sample
from tests.recipes.running import Run, resume
from tests.release import RELEASES, label, stored


def enter_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))


@pytest.mark.parametrize("stopped", stored("stopped/*"), ids=label)
def test_a_run_resumes_to_the_losses_of_its_release(stopped, tmp_path, monkeypatch, capsys):
    enter_copy(stopped.parents[1], tmp_path, monkeypatch)
    run, finished = resume(f"stopped/{stopped.name}"), Run(f"finished/{stopped.name}")
    printed = capsys.readouterr().out
    assert "resuming after step 3" in printed
    assert "changing" not in printed
    assert run.summary["status"] == "completed"
    assert run.column("step") == finished.column("step")
    assert run.column("lr") == pytest.approx(finished.column("lr"), rel=1e-12)
    assert run.column("train_loss")[:3] == Run(stopped).column("train_loss")
    limit = 3e-2 if "bf16" in stopped.name else 1e-4  # compare's, for the precision
    assert run.losses == pytest.approx(finished.losses, abs=limit, rel=0)
    assert compare([str(finished.path), str(run.path)]) == 0
    if stopped.name != "fermions":  # Its batches are floats, which each processor rounds its way.
        assert "paired: same initial weights" in capsys.readouterr().out


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_a_finished_run_is_left_alone_or_extended(release, tmp_path, monkeypatch, capsys):
    enter_copy(release, tmp_path, monkeypatch)
    before = Run(release / "finished/momentum")
    run = resume("finished/momentum")
    assert "already complete" in capsys.readouterr().out
    assert (run.losses, run.summary) == (before.losses, before.summary)
    resume(run.path, "trainer.max_steps=20")
    assert run.column("train_loss")[:-2] == before.column("train_loss")


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_compare_tells_stored_runs_apart(release, tmp_path, capsys):
    def verdict(*names):
        return compare([*(str(release / name) for name in names), "--out", str(tmp_path)])

    assert verdict("finished/stock", "finished/momentum") == 0
    assert "every gradient matches at steps 1, 4, 16" in capsys.readouterr().out
    assert verdict("finished/momentum", "stopped/momentum") == 1


@pytest.mark.parametrize("module", ["fusezoo.recipes.compare", "fusezoo.recipes.train"])
def test_programs_still_run_as_modules(module):
    done = subprocess.run([sys.executable, "-m", module, "--help"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"fusezoo-{module.rpartition('.')[2]}" in done.stdout


@pytest.mark.parametrize(
    "path", [p for p in stored("*/*/checkpoints/*") if p.parts[-3] != "fermions"], ids=label
)
def test_a_model_loads_as_the_manual_says(path):
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    settings = GPTSettings(**checkpoint["hyper_parameters"]["config"]["model"])
    model = GPT(settings, len(checkpoint["vocabulary"]))
    weights = {k.removeprefix("model."): v for k, v in checkpoint["state_dict"].items()}
    model.load_state_dict(weights)
    logits = model(torch.tensor([[checkpoint["vocabulary"].index(c) for c in "fused"]]))
    assert logits.shape == (1, 5, len(checkpoint["vocabulary"]))
    assert logits.isfinite().all()


@pytest.mark.parametrize("path", stored("*/*/checkpoints"), ids=label)
def test_a_run_is_sampled_without_its_text(path, capsys):
    status = sample([str(path.parent), "--prompt", "the ", "--length", "20"])
    printed = capsys.readouterr()
    if path.parent.name == "fermions":
        assert (status, "no language model" in printed.err) == (2, True)
    else:
        assert (status, printed.out[:4], len(printed.out)) == (0, "the ", 4 + 20 + 1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("stopped/stock --prompt=Qé", "never had the characters 'Qé'"),
        ("stopped/stock --temperature=nan", "--temperature must be"),
        ("stopped/stock --length=-1", "--length must be"),
        ("stopped", "choose one of stopped/adamw, "),
        ("finished/stock", "has no checkpoint"),
        ("text.txt", "not a checkpoint"),
    ],
)
def test_sampling_names_what_is_wrong(arguments, expected, monkeypatch, capsys):
    monkeypatch.chdir(RELEASES[0])
    assert sample(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
