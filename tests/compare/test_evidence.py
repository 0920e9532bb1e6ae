"""RunEvidence on a small LightningModule of a user's own."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from fusezoo.compare.readers.evidence_file import read_evidence, read_records
from fusezoo.compare.recording.fingerprints import _summarize
from fusezoo.optim import MergedMomentum
from fusezoo.recipes.evidence import RunEvidence
from tests.compare.folders import points
from tests.recipes.running import failure, resume, train

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

ROWS = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


class Regression(LightningModule):
    def __init__(self, make_optimizer, dropout):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)
        self.dropout = dropout or torch.nn.Identity()
        self.unused = torch.nn.Parameter(torch.ones(2))
        self.make_optimizer = make_optimizer

    def training_step(self, batch, batch_idx):
        return self.dropout(self.linear(batch["x"])).float().square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def record(folder, optimizer=torch.optim.SGD, rows=ROWS, dropout=None, resume=None, **options):
    torch.manual_seed(0)
    trainer = Trainer(
        accelerator="cpu",
        max_steps=options.pop("max_steps", 4),
        callbacks=[RunEvidence(folder)],
        barebones=True,
        **options,
    )
    batch_size = 4 // trainer.accumulate_grad_batches
    loader = DataLoader([{"x": row} for row in rows], batch_size)
    trainer.fit(Regression(optimizer, dropout), loader, ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    return read_evidence(folder / "evidence.jsonl")


def scaled_by(scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-6),
        ({"accumulate_grad_batches": 2}, 1e-6),
        ({"gradient_clip_val": 1e-3}, 1e-6),
        ({"optimizer": lambda p: MergedMomentum(p, max_grad_norm=1e-3)}, 1e-6),
        (scaled_by(256), 3e-3),
        (scaled_by(256) | {"optimizer": MergedMomentum}, 3e-3),
    ],
)
def test_records_the_whole_unscaled_unclipped_gradient(tmp_path, options, tolerance):
    evidence = record(tmp_path, **options)
    torch.manual_seed(0)
    linear = torch.nn.Linear(3, 2).double()
    linear(ROWS[:4].double()).square().mean().backward()
    assert list(evidence.gradients) == [1, 4]
    first = evidence.gradients[1]
    assert first["linear.weight"][0] == pytest.approx(linear.weight.grad.norm().item(), tolerance)
    assert first["unused"] == [0] * 9


def test_a_step_that_the_scaler_skips_is_no_wrong_gradient(tmp_path):
    evidence = record(tmp_path, max_steps=1, **scaled_by(2.0**40))
    assert (list(evidence.batches.steps), evidence.gradients) == ([1], {})


def test_batch_digest_sees_one_changed_value_but_not_the_split(tmp_path):
    whole = record(tmp_path / "whole")
    split = record(tmp_path / "split", accumulate_grad_batches=4)
    assert points(split.batches) == points(whole.batches)
    rows = ROWS.clone()
    rows[9, 2] += 1e-6
    changes = points(record(tmp_path / "changed", rows=rows).batches.minus(whole.batches))
    assert [step for step, change in changes.items() if change] == [3]
    assert not whole.masks.values.any()


def test_masks_match_only_for_the_same_dropout(tmp_path):
    class Inverted(torch.nn.Dropout):
        def forward(self, x):
            return 2 * x - super().forward(x)

    kinds = [torch.nn.Dropout, torch.nn.Dropout, Inverted]
    a, again, other = (points(record(tmp_path, dropout=kind(0.5)).masks) for kind in kinds)
    assert a == again
    assert len({*a.values(), *other.values()}) == 8


def test_resume_drops_the_steps_after_the_checkpoint(tmp_path):
    record(tmp_path / "early", max_steps=2)
    unbroken = record(tmp_path / "run")
    with (tmp_path / "run/evidence.jsonl").open("a") as file:
        file.write('{"step":5,"bat')
    resumed = record(tmp_path / "run", resume=tmp_path / "early/last.ckpt")
    assert [r["step"] for r in read_records(tmp_path / "run/evidence.jsonl")] == [0, 1, 2, 3, 4]
    assert (resumed.weights, resumed.gradients[1]) == (unbroken.weights, unbroken.gradients[1])


@pytest.mark.parametrize("line", ['{"step":2,"bat', "[]", '{"step":"2"}', "\0\0"])
def test_resuming_over_a_damaged_line_fails_in_one_line(stopped, tmp_path, capsys, line):
    path = shutil.copytree(stopped, tmp_path / "run") / "evidence.jsonl"
    lines = path.read_text().splitlines()
    path.write_text(damaged := "\n".join([*lines[:2], line, *lines[3:], ""]))
    message = failure(capsys, resume, path.parent, "trainer.max_steps=4")
    assert f"{path} is damaged at line 3" in message
    assert path.read_text() == damaged


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stopped"), "trainer.max_steps=3").path


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["evidence.jsonl", "evidence.jsonl.partial"])
def test_a_full_disk_fails_in_one_line(tmp_path, capsys, monkeypatch, name):
    opened = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *a, **k: opened(Path("/dev/full") if path.name == name else path, *a, **k),
    )
    message = failure(capsys, train, tmp_path / "run")
    assert "No space left" in message
    assert str(tmp_path / "run/evidence.jsonl") in message


@pytest.mark.parametrize("size", [1, 128, 4099, 1_100_000])
def test_summaries_estimate_the_distance_between_tensors(size):
    a, b = torch.randn(2, size)
    (norm, *ours), (_, *theirs) = _summarize(a, 1), _summarize(b, 1)
    assert norm == pytest.approx(a.double().norm().item(), 1e-12)
    assert 0.3 < math.dist(ours, theirs) / (a - b).norm() < 2


def test_the_stored_projections_never_change():
    assert _summarize(torch.arange(5000.0), 1)[1:3] == pytest.approx([34369.297, 100894.334])
