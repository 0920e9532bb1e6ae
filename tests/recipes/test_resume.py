import errno
import io
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusezoo.recipes.run.signals import StopOnSignal, restoring_signal_handlers
from tests.recipes.faults import FAULTY, fault
from tests.recipes.running import TINY, Run, assert_identical, failure, resume, train

DROPOUT = (FAULTY, "model.dropout=0.2", "model.attention_dropout=0.1")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *DROPOUT)


@pytest.fixture(scope="module")
def _stopped_at_5(tmp_path_factory):
    path = tmp_path_factory.mktemp("stopped")
    with fault("SIGTERM", step=5), pytest.raises(SystemExit):
        train(path, *DROPOUT)
    return path


@pytest.fixture
def stopped(_stopped_at_5, tmp_path):
    return Run(shutil.copytree(_stopped_at_5, tmp_path / "moved"))


@pytest.mark.parametrize(("name", "step"), [("SIGINT", 1), ("SIGTERM", 4), ("SIGUSR1", 7)])
def test_signal_saves_and_exits_non_zero(unbroken, tmp_path, capsys, name, step):
    handler = signal.getsignal(signal.Signals[name])
    with fault(name, step):
        line = failure(capsys, train, tmp_path, *DROPOUT, code=128 + signal.Signals[name])
    assert f"{name} after step {step}" in line
    assert signal.getsignal(signal.Signals[name]) is handler
    run = Run(tmp_path)
    assert (run.summary["status"], run.checkpoint["global_step"]) == ("interrupted", step)
    assert_identical(resume(tmp_path), unbroken)
    assert run.column("wall_time") == sorted(run.column("wall_time"))
    assert run.summary["kernel_calls"] == unbroken.summary["kernel_calls"]


@pytest.mark.parametrize(
    "overrides",
    [
        "layers=stock optim=adamw trainer.accumulate_grad_batches=2",
        "trainer.precision=bf16-true",
        "trainer.precision=bf16-true optim=adamw",
    ],
)
def test_two_stops_leave_no_trace(tmp_path, capsys, overrides):
    settings = (*DROPOUT, *overrides.split())
    with fault("SIGTERM", step=2):
        failure(capsys, train, tmp_path / "broken", *settings, code=143)
    with fault("SIGTERM", step=5):
        failure(capsys, train, tmp_path / "broken", *settings, "resume=true", code=143)
    assert_identical(resume(tmp_path / "broken"), train(tmp_path / "unbroken", *settings))


def test_kill_9(unbroken, tmp_path):
    program = [sys.executable, "-m", "fusezoo.recipes.train", *TINY, *DROPOUT]
    with fault("SIGKILL", step=6):
        root = Path(__file__).parents[2]
        killed = subprocess.run([*program, f"run_dir={tmp_path}"], cwd=root, check=False)
    assert killed.returncode == -signal.SIGKILL
    run = Run(tmp_path)
    assert (run.column("step")[-1], run.checkpoint["global_step"]) == (5, 3)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("6,4.1")
    assert_identical(resume(tmp_path), unbroken)


def test_a_second_ctrl_c_aborts_but_an_echo_of_the_first_does_not():
    stop = StopOnSignal()
    with restoring_signal_handlers(), mock.patch.object(time, "monotonic") as clock:
        stop.listen()
        for clock.return_value in (0.0, 0.1):
            signal.raise_signal(signal.SIGINT)
        assert stop.received == signal.SIGINT
        clock.return_value = 5.0
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_second_ctrl_c_exits_with_130(tmp_path, capsys, request):
    # A process that a shell starts in the background inherits SIG_IGN.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with fault("abort", step=5):
        assert "interrupted" in failure(capsys, train, tmp_path, FAULTY, code=130)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert Run(tmp_path).summary["status"] == "interrupted"


def test_one_command_starts_continues_and_leaves_alone(unbroken, tmp_path, capsys):
    with fault("SIGUSR1", step=2):
        failure(capsys, train, tmp_path, *DROPOUT, "resume=auto", code=138)
    assert_identical(train(tmp_path, *DROPOUT, "resume=auto"), unbroken)
    assert "resuming after step 2" in capsys.readouterr().out
    before = Run(tmp_path).files
    assert train(tmp_path, *DROPOUT, "resume=auto").files == before


def test_run_without_a_checkpoint_starts_again(unbroken, stopped):
    (stopped.path / "checkpoints/last.ckpt").unlink()
    assert_identical(resume(stopped.path), unbroken)


def test_full_disk_keeps_the_last_checkpoint(unbroken, stopped, capsys):
    def fail_midway(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(torch, "save", fail_midway):
        line = failure(capsys, resume, stopped.path)
    assert f"No space left on device: '{stopped.path / 'checkpoints/last.ckpt'}'" in line
    assert (stopped.summary["status"], stopped.checkpoint["global_step"]) == ("failed", 5)
    assert [path.name for path in (stopped.path / "checkpoints").iterdir()] == ["last.ckpt"]
    assert_identical(resume(stopped.path), unbroken)


@pytest.mark.parametrize(
    "change",
    [
        "optim.lr=0.05",
        "optim.momentum=0.5",
        "optim.nesterov=false",
        "optim.weight_decay=0.5",
        "optim.max_grad_norm=0.01",
        "schedule.final_fraction=1",
        "model.dropout=0",
        "data.batch_size=2",
        "trainer.max_steps=12",
    ],
)
def test_changed_setting_is_applied(unbroken, stopped, capsys, change):
    losses = resume(stopped.path, change).column("train_loss")
    assert f"changing {change.partition('=')[0]} from" in capsys.readouterr().out
    assert losses[:5] == unbroken.losses[:5]
    assert losses[6] != unbroken.losses[6]


def test_a_change_lasts_through_later_resumes(stopped, capsys):
    with fault("SIGTERM", step=6):
        failure(
            capsys, resume, stopped.path, "optim.lr=0.05", "schedule.final_fraction=1", code=143
        )
    assert resume(stopped.path).column("lr")[5:] == [0.05] * 3


def test_fused_run_continues_on_stock_layers(stopped):
    assert resume(stopped.path, "layers=stock").summary["status"] == "completed"
    assert stopped.config["layers"] == "stock"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("seed=1", "seed from 0 to 1"),
        ("model.width=32", "model.width from 16 to 32"),
        ("optim=adamw", "optim._target_"),
        ("trainer.precision=bf16-mixed", "trainer.precision"),
        ("trainer.accumulate_grad_batches=2", "accumulate_grad_batches"),
        ("trainer.max_steps=4", "has done 5 steps"),
        (f"data.path={__file__}", "the data is not"),
    ],
    ids=lambda value: value.partition("=")[0],
)
def test_changed_setting_is_refused(stopped, capsys, change, expected):
    before = stopped.files
    assert expected in failure(capsys, resume, stopped.path, change)
    assert stopped.files == before


def _zero_some_weights(data):
    largest = max(
        (
            entry
            for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()
            if "/data/" in entry.filename
        ),
        key=lambda entry: entry.file_size,
    )
    start = largest.header_offset + 512
    return data[:start] + bytes(2048) + data[start + 2048 :]


@pytest.mark.parametrize(
    ("name", "damage", "expected"),
    [
        ("checkpoints/last.ckpt", lambda data: data[:1000], "damaged"),
        ("checkpoints/last.ckpt", lambda data: b"", "damaged"),
        ("checkpoints/last.ckpt", _zero_some_weights, "checksums"),
        ("metrics.csv", lambda data: b"".join(data.splitlines(True)[:3]), "lacks some"),
        ("config.yaml", lambda data: data.replace(b"lr: 0.3", b"lr: 0.1"), "was edited"),
        ("launch.json", lambda data: data.replace(b'version": 1', b'version": 2'), "upgrade"),
        ("launch.json", lambda data: data[:9], "damaged"),
    ],
)
def test_damaged_folder_is_refused(stopped, capsys, name, damage, expected):
    (stopped.path / name).write_bytes(damage((stopped.path / name).read_bytes()))
    before = stopped.files
    assert expected in failure(capsys, resume, stopped.path)
    assert stopped.files == before


def test_checkpoint_from_the_future_is_refused(stopped, capsys):
    torch.save(stopped.checkpoint | {"format_version": 2}, stopped.path / "checkpoints/last.ckpt")
    assert "upgrade" in failure(capsys, resume, stopped.path)


def test_complete_run_is_left_as_it_is(stopped, capsys):
    before = resume(stopped.path).files
    (stopped.path / "summary.json").unlink()
    assert resume(stopped.path).files == before
    assert "has done 8 steps" in failure(capsys, resume, stopped.path, "optim.lr=0.1")


def test_signal_ends_a_sweep_and_resume_finishes_it(unbroken, tmp_path, capsys):
    sweep = (tmp_path, "--multirun", "seed=0,1", *DROPOUT)
    with fault("SIGINT", step=2):
        failure(capsys, train, *sweep, code=130)
    assert not (tmp_path / "seed-1").exists()
    train(*sweep, "resume=true")
    assert_identical(Run(tmp_path / "seed-0"), unbroken)
    assert Run(tmp_path / "seed-1").summary["status"] == "completed"
