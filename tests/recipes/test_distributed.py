"""Two or three CPU processes, over gloo on loopback."""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.recipes.faults import FAULTY, fault
from tests.recipes.running import TINY, Run, assert_identical, failure, resume, train

# Clipping at every step makes a norm taken over one shard show in the curve.
CLIPPED = (FAULTY, "optim.max_grad_norm=0.2")


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return train(tmp_path_factory.mktemp("single"), *CLIPPED)


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    yield
    assert not multiprocessing.active_children()
    assert not torch.distributed.is_initialized()
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer=ddp",
        "trainer=ddp trainer.accumulate_grad_batches=2",
        "trainer=fsdp",
        "trainer=fsdp trainer.accumulate_grad_batches=2",
        "trainer=fsdp layers=stock optim=sgd",
    ],
)
def test_follows_one_process(single, tmp_path, overrides):
    run = train(tmp_path, *CLIPPED, *overrides.split())
    assert run.summary["processes"] == 2
    assert run.losses == pytest.approx(single.losses, abs=1e-5)
    assert run.column("val_perplexity") == pytest.approx(single.column("val_perplexity"), rel=1e-4)
    torch.testing.assert_close(run.checkpoint["state_dict"], single.checkpoint["state_dict"])
    if "stock" not in overrides:
        assert run.summary["kernel_calls"].keys() == single.summary["kernel_calls"].keys()


def test_fsdp_with_empty_shards_and_a_tied_head(tmp_path):
    # Three processes share the two rows of the position table, and one validation window.
    odd = ("model.context=2", "model.positions=learned", "model.tie_head=true")
    odd += ("data.batch_size=3", "data.val_tokens=2", "trainer.max_steps=4", "optim.lr=0.03")
    sharded = train(tmp_path / "fsdp", *odd, "trainer=fsdp", "trainer.devices=3")
    assert sharded.losses == pytest.approx(train(tmp_path / "single", *odd).losses, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "rank"),
    [
        ("trainer=ddp", 1),
        ("trainer=ddp trainer.devices=3 data.batch_size=3", 0),
        ("trainer=fsdp trainer.precision=bf16-true", 0),
        ("trainer=fsdp trainer.precision=bf16-true optim=adamw", 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*find_unused_parameters")
def test_signal_to_any_process_stops_all_and_resumes(tmp_path, capsys, overrides, rank):
    settings = (FAULTY, "model.dropout=0.2", *overrides.split())
    with fault("SIGTERM", step=5, rank=rank):
        assert "after step 5" in failure(capsys, train, tmp_path / "broken", *settings, code=143)
    assert_identical(resume(tmp_path / "broken"), train(tmp_path / "unbroken", *settings))


@pytest.mark.parametrize(("first", "then"), [("single", "fsdp"), ("fsdp", "single")])
def test_checkpoint_moves_between_strategies(single, tmp_path, capsys, first, then):
    with fault("SIGINT", step=3):
        failure(capsys, train, tmp_path, *CLIPPED, f"trainer={first}", code=130)
    assert resume(tmp_path, f"trainer={then}").losses == pytest.approx(single.losses, abs=1e-5)


def test_nan_on_one_process_stops_all(tmp_path, capsys):
    with fault("nan_loss", step=2, rank=1):
        assert "at step 2" in failure(capsys, train, tmp_path, FAULTY, "trainer=ddp", code=1)


def test_killed_worker_is_reported(tmp_path, capsys):
    with fault("SIGKILL", step=5, rank=1):
        assert "worker process died" in failure(capsys, train, tmp_path, FAULTY, "trainer=ddp")
    assert Run(tmp_path).checkpoint["global_step"] == 3


def test_sweep_writes_one_tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("sweep", "--multirun", "trainer=ddp", "seed=0,1", "trainer.max_steps=2")
    runs = sorted(path.parent for path in tmp_path.rglob("metrics.csv"))
    assert runs == [tmp_path / "sweep/seed-0", tmp_path / "sweep/seed-1"]
    assert os.listdir(tmp_path) == ["sweep"]
    assert Run(runs[0]).losses != Run(runs[1]).losses


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_nodes_under_torchrun(single, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    program = ["-m", "fusezoo.recipes.train", *TINY, "optim.max_grad_norm=0.2"]
    program += ["trainer=fsdp", "trainer.num_nodes=2", f"run_dir={tmp_path}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={rank}", *program], env=environment)
        for rank in range(2)
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert Run(tmp_path).losses == pytest.approx(single.losses, abs=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_srun_starts_two_ranks_that_save_on_its_signal(single, tmp_path, capsys):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def variables(rank):
        slurm = {"NTASKS": 2, "NNODES": 1, "NODEID": 0, "NODELIST": "127.0.0.1", "JOB_ID": 7}
        slurm |= {"JOB_NAME": "train", "PROCID": rank, "LOCALID": rank}
        named = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        return named | {"MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}

    script = (*CLIPPED, "trainer=ddp", "resume=auto")
    program = [sys.executable, "-m", "fusezoo.recipes.train", *TINY, *script, f"run_dir={tmp_path}"]
    with fault("SIGUSR1", step=2, rank=1):
        root = Path(__file__).parents[2]
        second = subprocess.Popen(program, env=os.environ | variables(1), cwd=root)
    try:
        with mock.patch.dict(os.environ, variables(0)):
            assert "use trainer=ddp" in failure(capsys, train, tmp_path)
            assert "SIGUSR1 after step 2" in failure(capsys, train, tmp_path, *script, code=138)
        assert second.wait(timeout=600) == 138
    finally:
        second.kill()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    assert Run(tmp_path).summary["processes"] == 2
    assert train(tmp_path, *script).losses == pytest.approx(single.losses, abs=1e-5)
