"""Logs that the real Trainer, Lightning and TensorBoard write, and exports of W&B's shape."""

import functools
import json
import math
import shutil
import sys

import pandas
import pytest
import torch
from hydra.utils import instantiate
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from fusezoo.compare.readers.pickled_fields import read_pickled_fields
from fusezoo.layers import swap
from fusezoo.recipes.evidence import RunEvidence
from tests.compare.folders import compare, findings, losses, points, read, write_table
from tests.compare.trainers import STEPS, fit, gpt2, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An `output_dir`, and the Trainer's own history."""
    folder = tmp_path_factory.mktemp("trainer")
    trainer = make_trainer(folder, report_to="tensorboard", save_steps=4)
    trainer.train()
    trainer.save_state()
    return folder, trainer.state.log_history


def exported(history, path):
    table = pandas.DataFrame(history)
    writers = {
        "a.csv": table.to_csv,
        "a.jsonl": functools.partial(table.to_json, orient="records", lines=True),
        "a.json": lambda path: path.write_text(json.dumps(history)),
    }
    writers[path.name](path)
    return path


@pytest.mark.parametrize(
    "part",
    [".", "trainer_state.json", "checkpoint-6", "runs", "runs/*/*", "a.csv", "a.jsonl", "a.json"],
)
def test_every_log_of_a_trainer_says_the_same(tmp_path, trained, part):
    folder, history = trained
    if is_export := part.startswith("a."):
        path = exported(history, tmp_path / part)
    else:
        path = next(folder.glob(part)) if "*" in part else folder / part
    run = read(path)
    for curve, key in [(run.loss, "loss"), (run.val_loss, "eval_loss")]:
        assert points(curve) == pytest.approx({e["step"]: e[key] for e in history if key in e})
    assert len(run.losses) == 2
    if not is_export:
        assert (run.precision, run.config["learning_rate"]) == ("32", "0.001")
        assert (run.config["lr_scheduler_type"], run.config["model.n_embd"]) == ("linear", "16")
    assert compare(tmp_path / "out", folder, path)[0] == 0


def test_a_trainer_that_stopped_short_is_truncated_but_a_checkpoint_is_not(tmp_path, trained):
    checkpoint = shutil.copytree(trained[0] / "checkpoint-4", tmp_path / "run/checkpoint-4")
    assert "unfinished, at step 4 of 6" in findings(compare(tmp_path, *[tmp_path / "run"] * 2)[1])
    assert compare(tmp_path, checkpoint, checkpoint)[0] == 0


def test_a_resumed_trainer_is_one_run(tmp_path, trained):
    shutil.copytree(trained[0] / "checkpoint-4", tmp_path / "run/checkpoint-4")
    trainer = make_trainer(tmp_path / "run")
    trainer.train(resume_from_checkpoint=True)
    trainer.save_state()
    assert compare(tmp_path / "out", trained[0], tmp_path / "run")[0] == 0


def test_a_resume_between_logging_steps_is_named(tmp_path):
    options = {"logging_steps": 2, "save_steps": 3, "eval_strategy": "no"}
    whole = fit(tmp_path / "whole", **options)
    resumed = fit(tmp_path / "resumed", resume=str(whole / "checkpoint-3"), **options)
    assert "resumed between two logging steps" in findings(compare(tmp_path, whole, resumed)[1])


def test_a_fault_after_the_last_logged_step_shows_in_the_trainers_mean(tmp_path):
    def run(name, factor=1, resume=None):
        options = {"max_steps": 5, "logging_steps": 2, "save_steps": 2, "eval_strategy": "no"}
        trainer = make_trainer(tmp_path / name, **options)

        def spoil(model, inputs, output):
            output["loss"] = output["loss"] * (factor if trainer.state.global_step == 4 else 1)

        trainer.model.register_forward_hook(spoil)
        trainer.train(resume and str(resume))
        trainer.save_state()
        return tmp_path / name

    stock = run("stock")
    status, report = compare(tmp_path, stock, run("late", 1.01))
    assert status == 1
    assert "they parted after step 4" in findings(report)
    for step in (2, 4):
        assert compare(tmp_path, stock, run(f"{step}", resume=stock / f"checkpoint-{step}"))[0] == 0


def test_means_over_different_intervals_are_compared_as_means(tmp_path):
    runs = [fit(tmp_path / str(every), max_steps=12, logging_steps=every) for every in (1, 2)]
    status, report = compare(tmp_path / "out", *runs)
    assert status == 0, findings(report)


def test_bfloat16_is_read_from_the_trainers_arguments(tmp_path):
    state = fit(tmp_path / "a", bf16=True) / f"checkpoint-{STEPS}/trainer_state.json"
    content = json.loads(state.read_text())
    content["log_history"][0]["loss"] += 4.5e-3
    (shutil.copytree(state.parent, tmp_path / "b") / state.name).write_text(json.dumps(content))
    status, report = compare(tmp_path / "out", tmp_path / "a", tmp_path / "b")
    assert (status, [run["precision"] for run in report["runs"]]) == (0, ["bfloat16"] * 2)


@pytest.mark.parametrize("record", [False, True])
def test_a_nan_that_the_trainer_hides_is_found(tmp_path, record):
    model = gpt2()
    model.transformer.ln_f.weight.register_hook(lambda gradient: gradient * math.nan)
    folder = fit(tmp_path / "run", model, record=record, eval_strategy="no")
    status, report = compare(tmp_path / "out", folder, folder)
    assert (status, report["verdict"]) == (1, "disagree")
    assert ("train_loss is NaN at step 2" if record else "grad_norm is NaN") in findings(report)


def test_gpt2s_default_dropout_is_named(tmp_path):
    swap(fused := gpt2(0.1))
    _, report = compare(
        tmp_path / "out", fit(tmp_path / "a", gpt2(0.1)), fit(tmp_path / "b", fused)
    )
    assert report["verdict"] == "undecidable"
    assert "pdrop is 0.1" in report["comparisons"][0]["likely_cause"]
    assert "register_swap_rule" in report["comparisons"][0]["likely_cause"]


class Arguments:
    pass


class Loud:
    def __reduce__(self):
        return print, ("unpickled", "!")


@settings(max_examples=20)
@given(
    st.dictionaries(st.text(), st.none() | st.booleans() | st.integers() | st.floats(0) | st.text())
)
def test_saved_fields_are_read_without_unpickling(tmp_path, capsys, fields):
    saved = Arguments()
    vars(saved).update(fields, _nested={"bf16": True, "x": [1, (2,)]}, _loud=Loud())
    torch.save(saved, tmp_path / "training_args.bin")
    assert read_pickled_fields(tmp_path / "training_args.bin") == fields
    assert not capsys.readouterr().out


class Regression(LightningModule):
    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(3, 1)

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.linear(batch).square().mean(), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.linear(batch).square().mean(), on_step=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def lightning(folder, steps=12, kind=CSVLogger, resume=None, evidence=True, every=1, **settings):
    logger = kind(folder, name="")
    trainer = Trainer(
        accelerator="cpu",
        logger=logger,
        max_steps=steps,
        log_every_n_steps=every,
        callbacks=[RunEvidence(logger.log_dir)] * evidence,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
    model = Regression(trainer={"max_steps": steps}, **settings)
    trainer.fit(model, DataLoader(rows, 4), DataLoader(rows, 2), ckpt_path=resume)
    trainer.save_checkpoint(folder / f"{steps}.ckpt")
    return folder


@pytest.mark.parametrize("every", [1, 2])
def test_lightning_counts_from_zero_and_is_not_truncated(tmp_path, every):
    runs = lightning(tmp_path / "a"), lightning(tmp_path / "b", every=every)
    status, report = compare(tmp_path / "out", *runs)
    assert status == 0, findings(report)
    assert "every gradient matches at steps 1, 4" in findings(report)


def test_steps_from_zero_line_up_with_steps_from_one(tmp_path):
    folder = lightning(tmp_path / "a")
    table = write_table(tmp_path / "b.csv", loss=read(folder).loss.values)
    assert compare(tmp_path / "out", folder, table)[0] == 0


@pytest.mark.parametrize(
    ("kind", "evidence"), [(CSVLogger, True), (CSVLogger, False), (TensorBoardLogger, False)]
)
def test_resumed_versions_are_one_run(tmp_path, capsys, kind, evidence):
    run = functools.partial(lightning, kind=kind, evidence=evidence)
    resumed = run(tmp_path / "resumed", 4)
    run(resumed, 8, resume=resumed / "4.ckpt")
    run(resumed, 12, resume=resumed / "8.ckpt")
    assert compare(tmp_path / "out", resumed)[0] == 2
    assert "is a single run, resumed" in capsys.readouterr().err
    for paths in ([resumed], sorted(resumed.glob("version_*"))):
        status, report = compare(tmp_path / "out", run(tmp_path / f"whole{len(paths)}"), *paths)
        assert status == 0, findings(report)
        assert report["runs"][1]["name"] == "resumed/version_0+version_1+version_2"
        assert "over 12 steps" in findings(report)
        assert ("matches at steps 1, 4" in findings(report)) == evidence


def test_two_runs_resumed_from_one_checkpoint_stay_two(tmp_path):
    logs = lightning(tmp_path / "logs", 4)
    for _ in range(2):
        lightning(logs, resume=logs / "4.ckpt")
    names = [run["name"] for run in compare(tmp_path / "out", logs)[1]["runs"]]
    assert names == ["version_0+version_1", "version_0+version_2"]


def test_a_hydra_partial_among_the_hyper_parameters_is_read(tmp_path):
    config = {"_target_": "torch.optim.AdamW", "_partial_": True, "lr": 0.5, "betas": [0.9, 0.95]}
    folder = lightning(tmp_path, 2, optimizer=instantiate(config))
    assert "!!python/" in (folder / "version_0/hparams.yaml").read_text()
    found = read(folder).config
    assert (found["optimizer.lr"], found["optimizer.betas"]) == ("0.5", '["0.9", "0.95"]')
    (folder / "version_0/hparams.yaml").write_text("a: [")
    assert "passed over" in read(folder).notes[0]


@pytest.mark.parametrize("style", ["scalar", "tensor", "scalars"])
def test_a_summary_writers_folder(tmp_path, style):
    for steps, curve in [(range(15), losses(1)), (range(10, 20), losses())]:
        with SummaryWriter(tmp_path, filename_suffix=f".{steps.start}") as writer:
            for step in steps:
                if style == "scalars":
                    writer.add_scalars("loss", {"train": curve[step], "val": 1.5}, step)
                else:
                    writer.add_scalar("Loss/train", curve[step], step, new_style=style == "tensor")
                    writer.add_scalar("Loss/val", 1.5, step)
            writer.add_hparams({"lr": 0.1}, {"accuracy": 0.5})
    run = read(tmp_path)
    assert list(run.loss.values) == pytest.approx(losses(1)[:10] + losses()[10:])
    assert (run.path, run.val_loss.last_value, len(run.wall_time)) == (tmp_path, 1.5, 20)


def test_damaged_events_do_not_agree(tmp_path, trained):
    (events,) = trained[0].glob("runs/*/*")
    (torn := tmp_path / events.name).write_bytes(events.read_bytes()[:-500])
    status, report = compare(tmp_path / "out", torn, torn)
    assert status == 1
    assert "cut short or damaged" in report["warnings"][0]


def test_tensorboard_is_optional(tmp_path, trained, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard.util.tensor_util", None)
    assert compare(tmp_path, trained[0], trained[0])[0] == 0
    assert compare(tmp_path, trained[0], trained[0] / "runs")[0] == 2
    assert "pip install 'fusezoo[tensorboard]'" in capsys.readouterr().err


def wandb_export(path, runs):
    twins = [(f"{name} - {column}{twin}", values) for name, curve in runs
             for column, values in [("_step", range(len(curve))), ("train/loss", curve)]
             for twin in ("", "__MIN", "__MAX")]  # fmt: skip
    rows = [["train/global_step", *(heading for heading, _ in twins)]]
    rows += zip(range(1, 21), *(values for _, values in twins), strict=True)
    path.write_text("\n".join(",".join(f'"{cell}"' for cell in row) for row in rows))
    return path


def test_a_wandb_export_has_a_run_a_column(tmp_path):
    broken = [*losses()[:-1], "NaN"]
    runs = [("stock", losses()), ("a - b", losses()), ("stock", broken), ("other", losses(1))]
    _, report = compare(tmp_path / "out", wandb_export(tmp_path / "export.csv", runs))
    assert [(c["run"], c["verdict"]) for c in report["comparisons"]] == [
        ("a - b", "agree"),
        ("stock (2)", "disagree"),
        ("other", "undecidable"),
    ]
    alone = wandb_export(tmp_path / "one.csv", runs[:1])
    assert compare(tmp_path / "out", alone, write_table(tmp_path / "b.csv", loss=losses()))[0] == 0


@pytest.mark.parametrize(
    ("name", "verdict"), [("run-{}", "undecidable"), ("stock-seed{}", "agree")]
)
def test_the_runs_of_an_export_are_seeds_only_if_they_say_so(tmp_path, name, verdict):
    runs = [*((name.format(seed), losses(seed)) for seed in range(3)), ("fused", losses(9))]
    assert compare(tmp_path, wandb_export(tmp_path / "a.csv", runs))[1]["verdict"] == verdict


@pytest.mark.parametrize(
    ("name", "metric"), [("a.csv", "Value"), ("run-a-tag-train_loss.csv", "train_loss")]
)
def test_tensorboards_export(tmp_path, name, metric):
    rows = [f"{1.7e9 + step / 2},{step},{loss}" for step, loss in enumerate(losses(), 1)]
    (tmp_path / name).write_text("\r\n".join(["Wall time,Step,Value", *rows]))
    run = read(tmp_path / name)
    assert (run.metric, list(run.loss.values), run.wall_time.last_value) == (metric, losses(), 9.5)


def test_a_long_table_of_runs_and_tags(tmp_path):
    curves = {
        "a,Loss/train": losses(),
        "a,lr": losses(1),
        "b,Loss/train": losses(),
        "b,lr": losses(),
    }
    rows = [f"{key},{step},{curve[step]}\n" for step in range(20) for key, curve in curves.items()]
    (tmp_path / "a.csv").write_text("".join(["run,tag,step,value\n", *rows]))
    status, report = compare(tmp_path / "out", tmp_path / "a.csv")
    assert (status, [run["name"] for run in report["runs"]]) == (0, ["a", "b"])
    assert compare(tmp_path / "out", tmp_path / "a.csv", "--metric", "lr")[0] == 1


@pytest.mark.parametrize(
    "lines",
    [
        '{"step": 1, "loss": 3}\n\n{"step": 2, "loss": "2.5", "eval_loss": 1}\n{"step": 3, "lo',
        '{"lr": 1}\n{"iter": 1, "train": {"loss": 3}}\n'
        '{"iter": 2, "train": {"loss": 2.5}, "val": {"loss": 1}}',
        '{"step": 1, "split": "train", "loss": 3}\n{"step": 2, "split": "train", "loss": 2.5}\n'
        '{"step": 2, "split": "val", "loss": 1}\n',
    ],
)
def test_json_lines(tmp_path, lines):
    (tmp_path / "log.txt").write_text(lines)
    run = read(tmp_path / "log.txt")
    assert (points(run.loss), points(run.val_loss)) == ({1: 3, 2: 2.5}, {2: 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"step": 1, "loss": 3}\nepoch 2\n', "line 2 is not JSON"),
        ("a.jsonl", '{"loss": 3}\n', "no 'step' column"),
        ("a.jsonl", '{"step": 1, "loss": 3}\n[]\n', "line 2: expected an object"),
        ("a.json", '{"log_history": [{"step": 1, "loss": "low"}]}', "entry 1: loss is 'low'"),
        ("a.json", '{"log_history": [', "not valid JSON"),
        ("a.json", "{}", "no log_history"),
        ("a.tfevents", "no events in here", "not a TensorBoard event file"),
    ],
)
def test_unusable_logs(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    assert compare(tmp_path / "out", tmp_path / name, tmp_path / name)[0] == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert str(tmp_path / name) in line
