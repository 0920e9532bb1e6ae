"""Lightning's own arguments, callbacks, loggers and DataModules, and recipes in either style."""

import csv
import itertools
import math
from typing import ClassVar
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from fusezoo.recipes.callbacks import SwapLayers
from fusezoo.recipes.gpt.recipe import LanguageModel
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run import usage
from tests.recipes.faults import FAULTY, fault
from tests.recipes.running import Run, assert_identical, failure, resume, train


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"))


class Watch(Callback):
    batches: ClassVar[list[tuple[int, int]]] = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert isinstance(trainer.datamodule, LightningDataModule)
        self.batches.append((trainer.global_step, batch_idx))


def test_trainer_arguments_and_a_callback_of_ones_own(plain, tmp_path):
    added = ("+trainer.limit_val_batches=1", "+trainer.val_check_interval=3")
    added += ("+trainer.num_sanity_val_steps=1", f"+callbacks.watch._target_={__name__}.Watch")
    run = train(tmp_path, *added)
    assert Watch.batches == [(0, 0), (3, 0), (6, 0), (8, 0)]
    assert run.column("train_loss") == plain.column("train_loss")
    assert len(run.column("val_loss")) == 3


def test_a_run_may_do_without_validation(plain, tmp_path):
    assert train(tmp_path, "+trainer.limit_val_batches=0").losses == plain.column("train_loss")


def test_monitor_logger_and_best_checkpoint_across_a_stop(plain, tmp_path, capsys):
    logger = "+loggers.mine._target_=lightning.pytorch.loggers.CSVLogger"
    with fault("SIGTERM", step=5):
        settings = (FAULTY, logger, "callbacks=[lr_monitor,best_checkpoint]")
        failure(capsys, train, tmp_path, *settings, code=143)
    run = resume(tmp_path)
    assert_identical(run, plain)
    assert run.column("lr-MergedMomentum/pg1") == pytest.approx(run.column("lr"))
    assert torch.load(tmp_path / "checkpoints/best.ckpt")["global_step"] == 8

    files = sorted(tmp_path.glob("lightning_logs/*/metrics.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    for name, steps in {"train_loss": range(1, 9), "val_loss": [4, 8]}.items():
        logged = [(int(row["step"]), float(row[name])) for row in rows if row.get(name)]
        assert logged == list(zip(steps, run.column(name), strict=True))


def test_a_monitor_needs_no_logger(tmp_path):
    monitor = "+callbacks.lr._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    run = train(tmp_path, monitor, "+trainer.log_every_n_steps=2")
    rates = run.column("lr")
    assert run.column("lr-MergedMomentum/pg1") == pytest.approx([rates[0], *rates[1::2]])


def test_early_stopping_completes_a_run_and_more_patience_continues_it(plain, tmp_path, capsys):
    prefix = "callbacks.early_stopping"
    settings = ("callbacks=early_stopping", f"{prefix}.min_delta=9", f"{prefix}.patience=2")
    run = train(tmp_path, *settings, "trainer.validate_every=1")
    assert (run.summary["status"], run.column("step")) == ("completed", [1, 2, 3])
    assert (tmp_path / "sample.txt").exists()
    resume(tmp_path)
    assert "already complete" in capsys.readouterr().out
    resume(tmp_path, f"{prefix}.patience=9")
    assert run.column("train_loss") == plain.column("train_loss")
    assert "reason" not in run.summary


def test_a_time_limit_validates_and_saves(tmp_path, capsys):
    limit = ("+trainer.max_time={hours:1}", "trainer.accumulate_grad_batches=2")
    with mock.patch.object(Timer, "time_elapsed", side_effect=itertools.count(0, 2000)):
        run = train(tmp_path, *limit)
    assert 0 < run.checkpoint["global_step"] == run.summary["steps"] < 4
    assert len(run.column("val_loss")) == 1
    no_time = "+trainer.max_time={hours:0}"
    assert "before it took a step" in failure(capsys, resume, tmp_path, no_time)


class Regression(Recipe):
    sections = ("model", "data", "sample")

    def __init__(self, config):
        super().__init__(config)
        self.model = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 1))

    def loss(self, inputs):
        return F.mse_loss(self.model(inputs), inputs.sum(1, keepdim=True))


class WithHooksOfItsOwn(Regression):
    """As 0.1.0 had it."""

    def make_batch(self, step, part, parts):
        return torch.randn(4, 3)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.record(train_loss=loss, index=torch.tensor(batch_idx), third=torch.tensor(0))
        if self.global_step == 1:
            self.record(rare=loss)
        return loss

    def evaluate(self):
        assert not self.training
        assert not torch.is_grad_enabled()
        return {"val_loss": float(self.loss(torch.eye(3))), "third": 1 / 3}


class Shuffled(LightningDataModule):
    def setup(self, stage):
        self.rows = TensorDataset(torch.arange(30.0).view(10, 3) / 30)

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows, batch_size=4)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0]


class AsInLightning(Regression):
    def __init__(self, config):
        super().__init__(config)
        self.datamodule = Shuffled()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log_dict({"train_loss": loss, "total": batch.sum()})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


def whole_and_resumed(tmp_path, recipe, *settings):
    settings = (f"recipe={__name__}.{recipe}", "schedule.final_fraction=1", *settings)
    whole = train(tmp_path / "whole", *settings)
    train(tmp_path / "cut", *settings, "trainer.max_steps=4")
    assert resume(tmp_path / "cut", "trainer.max_steps=8").losses == whole.losses
    assert len(whole.losses) == 8 + 2
    return whole


def test_make_batch_record_and_evaluate(tmp_path):
    run = whole_and_resumed(tmp_path, "WithHooksOfItsOwn", "trainer.accumulate_grad_batches=2")
    assert run.column("index") == [2 * step + 0.5 for step in range(8)]
    assert run.column("rare") == run.column("train_loss")[1:2]
    assert run.column("third") == [0, 0, 0, 1 / 3] * 2


def test_an_ordinary_loader_is_shuffled_each_epoch_and_resumes_within_one(tmp_path):
    totals = whole_and_resumed(tmp_path, "AsInLightning").column("total")
    assert math.fsum(totals[:5]) == pytest.approx(sum(range(30)) / 30)
    assert totals[5:] != totals[:3]


class Extended(LanguageModel):
    def make_batch(self, step, part, parts):
        return super().make_batch(step + 1, part, parts)

    def evaluate(self):
        weight = self.model.head.weight.clone()
        self.model.head.weight.zero_()
        blind = super().evaluate()["val_loss"]
        self.model.head.weight.copy_(weight)
        return super().evaluate() | {"blind": blind}


def test_a_language_model_builds_on_the_hooks(plain, tmp_path):
    run = train(tmp_path, f"recipe={__name__}.Extended", "trainer.max_steps=1")
    assert run.summary["blind"] == pytest.approx(math.log(run.summary["vocabulary_size"]))
    assert run.summary["val_loss"] != run.summary["blind"]
    assert Run(tmp_path).losses[0] != plain.losses[0]


class Bigram(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[:, 0]), batch[:, 1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", [False, True])
def test_the_swapping_callback_fuses_the_loss_if_asked(loss):
    trainer = Trainer(
        accelerator="cpu", max_steps=2, barebones=True, callbacks=SwapLayers(loss=loss)
    )
    before = usage.kernel_calls()
    trainer.fit(Bigram(), DataLoader(torch.randint(9, (6, 2)), 3))
    assert (usage.kernel_calls() - before)["cross_entropy_both"] == 2 * loss
