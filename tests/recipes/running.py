"""Runs fusezoo-train's real entry point in this process, which saves importing Lightning again."""

import csv
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from fusezoo.recipes.train import main

DOCUMENTS = [
    "".join(f"Row {n * line} of part {n}: a naïve café adds {line}.\n" for line in range(12))
    for n in range(6)
]
SHORT = (
    "model.context=16",
    "data.batch_size=4",
    "data.val_tokens=80",
    "sample.length=5",
    "schedule.warmup_steps=2",
    "trainer.max_steps=8",
    "trainer.validate_every=4",
    "trainer.checkpoint_every=3",
    "trainer.accelerator=cpu",
    "trainer.enable_progress_bar=false",
)
TINY = ("model.depth=2", "model.width=16", "model.heads=2", *SHORT)


class Run:
    def __init__(self, path):
        self.path = Path(path)

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def config(self):
        return yaml.safe_load((self.path / "config.yaml").read_text(encoding="utf-8"))

    @property
    def checkpoint(self):
        return torch.load(self.path / "checkpoints/last.ckpt", weights_only=True)

    def column(self, name):
        with (self.path / "metrics.csv").open(newline="") as file:
            return [float(row[name]) for row in csv.DictReader(file) if row[name]]

    @property
    def losses(self):
        return self.column("train_loss") + self.column("val_loss")

    @property
    def files(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}


def command(*arguments):
    # Hydra would compose the config once more to look for `hydra.mode`: a third of a tiny run.
    quickly = mock.patch("hydra._internal.hydra.Hydra.get_mode", return_value=None)
    with quickly, mock.patch.object(sys, "argv", ["fusezoo-train", *arguments]):
        main()


def train(run_dir, *overrides):
    """Train the tiny GPT."""
    command(*TINY, f"run_dir={run_dir}", *overrides)
    return Run(run_dir)


def resume(run_dir, *overrides):
    command(f"run_dir={run_dir}", "resume=true", *overrides)
    return Run(run_dir)


def failure(capsys, action, *arguments, code=2):
    """The one line that a failing command prints."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_:
        action(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_.value.code == code, line
    return line


def assert_identical(run, other):
    assert run.column("step") == other.column("step")
    assert run.losses == other.losses
    weights, other_weights = run.checkpoint["state_dict"], other.checkpoint["state_dict"]
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    for name in ("evidence.jsonl", "sample.txt"):
        assert (run.path / name).read_bytes() == (other.path / name).read_bytes()
