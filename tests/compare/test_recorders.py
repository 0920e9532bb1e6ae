"""`Recorder` in a plain loop, and `TrainerRecorder` in the real Trainer."""

import copy
import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from fusezoo.compare import Recorder
from fusezoo.layers import register_swap_rule, swap
from tests.compare.folders import compare, findings, points, read
from tests.compare.trainers import (
    BATCH,
    PARAMETER,
    STEPS,
    TOKENS,
    fit,
    fused_gpt2,
    gpt2,
    loop,
    make_trainer,
)


def recorded_fit(folder, model=None, **options):
    return fit(folder, model, record=True, **options)


RUNNERS = {"loop": loop, "trainer": recorded_fit}
either = pytest.mark.parametrize("kind", RUNNERS)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return {kind: run(tmp_path_factory.mktemp(kind)) for kind, run in RUNNERS.items()}


def assert_agree(tmp_path, a, b):
    status, report = compare(tmp_path / "out", a, b)
    assert status == 0, findings(report)
    assert "paired: same initial weights" in findings(report)
    assert f"over {STEPS} steps" in findings(report)
    assert "every gradient matches at steps 1, 4" in findings(report)


def assert_only_the_gradient_differs(tmp_path, a, b):
    status, report = compare(tmp_path / "out", a, b)
    (entry,) = report["comparisons"]
    (found,) = entry["gradient_differences"]
    assert (status, entry["first_diverging_step"], found["parameter"]) == (1, None, PARAMETER)
    assert found["norm"] / found["baseline_norm"] == pytest.approx(2, rel=1e-3)


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


@either
def test_a_swapped_model_agrees(tmp_path, stock, kind):
    assert_agree(tmp_path, stock[kind], RUNNERS[kind](tmp_path / "fused", fused_gpt2()))


@either
def test_a_doubled_gradient_is_caught_while_the_losses_match(tmp_path, stock, kind):
    doubled = RUNNERS[kind](tmp_path / "doubled", gpt2(doubled=True))
    assert_only_the_gradient_differs(tmp_path, stock[kind], doubled)


def test_the_loop_records_the_float64_loss_and_gradient(stock):
    model, run = gpt2().double(), read(stock["loop"])
    loss = model(TOKENS[:BATCH], labels=TOKENS[:BATCH]).loss
    loss.backward()
    assert run.loss.values[0] == pytest.approx(loss.item(), rel=1e-6)
    norm = model.get_parameter(PARAMETER).grad.norm().item()
    assert run.evidence.gradients[1][PARAMETER][0] == pytest.approx(norm, rel=1e-5)
    assert list(run.val_loss.steps) == [STEPS]


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 1},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"label_smoothing_factor": 0.1, "logging_steps": 500},
        {"scaler": 1024.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_trainer_records_its_own_loss_and_unclipped_norm(tmp_path, options):
    scale = (options := dict(options)).pop("scaler", None)
    trainer = make_trainer(tmp_path, record=True, max_grad_norm=1e-3, **options)
    if scale:  # accelerate makes one only on a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    trainer.train()
    assert (trainer.optimizer.scaler is not None) == bool(scale)
    run = read(tmp_path)
    assert points(run.loss) == pytest.approx(logged(trainer, "loss"), rel=1e-6)
    assert (len(run.loss), points(run.val_loss)) == (STEPS, logged(trainer, "eval_loss"))
    for step in (1, 4):
        norm = math.hypot(*(summary[0] for summary in run.evidence.gradients[step].values()))
        # Not knowing of the scaler, accelerate logs the scaled norm.
        assert norm * (scale or 1) == pytest.approx(logged(trainer, "grad_norm")[step], rel=1e-5)
    assert not trainer.model._forward_hooks


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_accumulation_and_loss_scaling_keep_a_loop_paired(tmp_path, stock, scale):
    scaler = scale and torch.amp.GradScaler("cpu", init_scale=scale)
    run = loop(tmp_path / "run", fused_gpt2(), parts=2, scaler=scaler)
    assert_agree(tmp_path, stock["loop"], run)


def test_a_step_that_overflows_is_no_wrong_gradient(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    run = read(loop(tmp_path, steps=range(2), scaler=scaler, autocast=torch.float16))
    assert (run.precision, run.evidence.gradients) == ("16", {})


def test_two_ranks_pair_with_one_process(tmp_path, stock):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.compare.trainers", tmp_path],
            cwd=Path(__file__).parents[2],
            env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for kind in RUNNERS:
        assert_agree(tmp_path, stock[kind], tmp_path / f"{kind}-split")
        assert_only_the_gradient_differs(tmp_path, stock[kind], tmp_path / f"{kind}-doubled")


def test_a_killed_trainer_is_truncated_until_it_is_resumed(tmp_path, stock):
    class Crash(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert state.global_step < 5, "killed"

    with pytest.raises(AssertionError, match="killed"):
        recorded_fit(tmp_path / "run", callbacks=[Crash()], save_steps=3)
    assert compare(tmp_path / "out", tmp_path / "run", tmp_path / "run")[0] == 1
    assert_agree(
        tmp_path, stock["trainer"], recorded_fit(tmp_path / "run", fused_gpt2(), resume=True)
    )
    assert len((tmp_path / "run/evidence.jsonl").read_text().splitlines()) == 1 + STEPS


@pytest.mark.parametrize(("saved", "lost"), [(3, 0), (1, 0), (2, 1), (2, 3), (0, 4)])
def test_a_loop_resumes_from_the_step_of_its_weights(tmp_path, stock, saved, lost):
    model, folder = gpt2(), tmp_path / "run"
    loop(folder, model, range(saved))
    checkpoint = copy.deepcopy(model)
    loop(folder, model, range(saved, saved + lost))
    loop(folder, checkpoint, range(saved, STEPS))
    assert_agree(tmp_path, stock["loop"], folder)
    assert (folder / "evidence.jsonl").read_text() == (stock["loop"] / "evidence.jsonl").read_text()


def test_another_run_in_the_folder_is_kept_aside(tmp_path):
    before = (loop(tmp_path) / "metrics.csv").read_text()
    with pytest.warns(UserWarning, match="held a run with other weights"):
        loop(tmp_path, gpt2(seed=1), range(2))
    assert list(read(tmp_path).loss.steps) == [1, 2]
    assert [file.read_text() for file in tmp_path.glob("*/metrics.csv")] == [before]
    assert list(read(loop(tmp_path, steps=range(1), steps_done=9)).loss.steps) == [1, 2, 10]


@either
def test_dropout_is_named_and_the_advice_works(tmp_path, kind):
    swap(fused := gpt2(0.1))
    with register_swap_rule(torch.nn.Dropout, None):
        swap(same_masks := gpt2(0.1))
    folders = []
    for model in (gpt2(0.1), fused, same_masks):
        torch.manual_seed(0)
        folders.append(RUNNERS[kind](tmp_path / str(len(folders)), model))
    _, report = compare(tmp_path / "out", *folders[:2])
    assert report["verdict"] == "undecidable"
    assert "register_swap_rule(torch.nn.Dropout, None)" in report["comparisons"][0]["likely_cause"]
    assert_agree(tmp_path, folders[0], folders[2])


def test_the_same_start_in_another_dtype_is_no_resume(tmp_path):
    loop(tmp_path)
    with pytest.warns(UserWarning, match="held a run with other weights"):
        assert read(loop(tmp_path, gpt2().half(), range(1))).last_step == 1


def test_a_recording_left_from_an_earlier_run_is_named(tmp_path):
    assert not read(recorded_fit(tmp_path, logging_steps=3)).notes
    (note,) = read(fit(tmp_path, gpt2(seed=1), logging_steps=3)).notes
    assert "left from an earlier run" in note


def test_numpy_batches_are_told_apart(tmp_path):
    for name, rows in [("a", TOKENS.numpy()), ("b", TOKENS.numpy()[::-1])]:
        torch.manual_seed(0)
        recorder = Recorder(model := torch.nn.Linear(8, 1), tmp_path / name)
        (loss := model(torch.tensor(rows[:2].copy()).float()).mean()).backward()
        recorder.step(loss, rows[:2])
    assert "the batches differ" in findings(compare(tmp_path, tmp_path / "a", tmp_path / "b")[1])


def test_an_evaluation_after_training_is_recorded(tmp_path):
    trainer = make_trainer(tmp_path, record=True, max_steps=2, eval_strategy="no")
    trainer.train()
    assert {2: trainer.evaluate()["eval_loss"]} == points(read(tmp_path).val_loss)


def test_precision_is_recorded(tmp_path):
    assert read(loop(tmp_path / "a", steps=range(1), autocast=torch.bfloat16)).precision == "bf16"
    assert read(loop(tmp_path / "b", gpt2().double(), range(1))).precision == "64"
    assert read(recorded_fit(tmp_path / "c", bf16=True, max_steps=1)).precision == "bf16"


def test_a_compiled_model_keeps_its_whole_graph_and_its_names(tmp_path):
    def run(folder, wrap):
        torch.manual_seed(0)
        model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 2)))
        recorder = Recorder(model, folder)
        for batch in TOKENS.float().split(BATCH):
            with torch.autocast("cpu"):
                loss = model(batch).float().square().mean()
            loss.backward()
            recorder.step(loss, batch)
        return folder

    compiled = run(tmp_path / "b", lambda m: torch.compile(m, backend="aot_eager", fullgraph=True))
    assert_agree(tmp_path, run(tmp_path / "a", lambda model: model), compiled)
    assert read(compiled).precision == "bf16"


def test_misuse_is_refused(tmp_path):
    recorder = Recorder(model := torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(RuntimeError, match="after backward"):
        recorder.step(1.0, torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"loss must be one number, got a tensor of shape \(2,\)"):
        recorder.step(torch.ones(2), torch.ones(1, 2))
    assert not list(tmp_path.iterdir())
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="would be lost"):
        Recorder(model, tmp_path)


def test_no_token_is_stored(tmp_path):
    folder = recorded_fit(tmp_path, max_steps=1, hub_token="hf_made_up")
    assert "hf_made_up" not in (folder / "hparams.yaml").read_text()
    assert "hf_made_up" not in json.dumps(read(folder / "checkpoint-1").config)
