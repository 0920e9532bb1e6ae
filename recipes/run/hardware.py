"""Chooses the device and the number of processes, and starts the processes."""

import multiprocessing
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from fusezoo.recipes.errors import RecipeError, StoppedError
from fusezoo.recipes.settings import TrainerSettings

# How long the other processes have to notice that one is gone, before they are ended.
_GRACE_SECONDS = 30
_WORKER_DIED = "a worker process died; resume=true continues from the last checkpoint"


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    devices: int
    """Processes on each node."""


def choose_hardware(settings: TrainerSettings) -> Hardware:
    alone = settings.strategy == "single"
    gpus = {"cuda": torch.cuda.device_count(), "mps": alone and torch.backends.mps.is_available()}
    accelerator = settings.accelerator
    if accelerator in ("auto", "gpu"):
        otherwise = "cpu" if accelerator == "auto" else "cuda"
        accelerator = next((name for name, count in gpus.items() if count), otherwise)
    if accelerator != "cpu" and not gpus[accelerator]:
        raise RecipeError(
            f"trainer.accelerator={settings.accelerator}, but torch finds no such GPU"
        )
    if accelerator == "cpu" and settings.precision == "16-mixed":
        raise RecipeError("trainer.precision=16-mixed needs a GPU; on a CPU use bf16-mixed")

    if settings.devices != "auto":
        devices = int(settings.devices)
    elif alone:
        devices = 1
    elif _is_under_srun():
        devices = _tasks_per_node()
    else:
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", gpus.get(accelerator, 2)))
    if devices > gpus.get(accelerator, devices):
        raise RecipeError(f"trainer.devices={devices}, but torch finds {gpus[accelerator]} GPUs")
    _check_launcher(devices * settings.num_nodes, settings.num_nodes)
    return Hardware(accelerator, devices)


def _check_launcher(processes: int, nodes: int) -> None:
    if launcher_rank() is None:
        if nodes > 1:
            raise RecipeError("trainer.num_nodes above 1 needs a launcher: torchrun or srun")
        return
    started = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS", "1"))
    if _is_under_srun():
        started_nodes = int(os.environ.get("SLURM_NNODES", nodes))
        if started_nodes != nodes:
            raise RecipeError(f"srun uses {started_nodes} nodes: trainer.num_nodes must match")
    if started != processes:
        raise RecipeError(
            f"the launcher started {started} processes and the settings ask for {processes}; "
            "use trainer=ddp or trainer=fsdp, with trainer.devices and trainer.num_nodes to match"
        )


def launcher_rank() -> int | None:
    """This process's global rank, if a launcher such as torchrun or srun started it."""
    if "LOCAL_RANK" in os.environ and "RANK" in os.environ:
        return int(os.environ["RANK"])
    if SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1:
        return int(os.environ["SLURM_PROCID"])
    return None


def _is_under_srun() -> bool:
    # The workers below get the same variables as torchrun's, which srun may have started.
    return launcher_rank() is not None and "LOCAL_RANK" not in os.environ


def _tasks_per_node() -> int:
    return int(os.environ["SLURM_NTASKS"]) // int(os.environ.get("SLURM_NNODES", "1"))


def cluster_environment() -> ClusterEnvironment:
    if launcher_rank() is None:
        return LightningEnvironment()
    if not _is_under_srun():
        return TorchElasticEnvironment()
    # Lightning insists on this one, which `srun -n` does not set.
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(_tasks_per_node()))
    return SLURMEnvironment(auto_requeue=False)


@contextmanager
def process_group(processes: int, worker: Callable[..., object], *args: Any) -> Iterator[None]:
    """Run `worker(*args)` as ranks 1 and up, while the caller's block is rank 0.

    Lightning would start them by running the command line again, which under `--multirun` is the
    whole sweep. A sweep also needs the environment back as it was.
    """
    environment, threads = dict(os.environ), torch.get_num_threads()
    workers: list[BaseProcess] = []
    done = threading.Event()
    # Lightning starts a group even for one process, and the next run of a sweep would inherit it.
    owns_group = launcher_rank() is None and not _is_in_group()
    try:
        if processes > 1 and launcher_rank() is None:
            workers = _start_workers(processes, worker, args)
            threading.Thread(target=_watch_workers, args=(workers, done), daemon=True).start()
        yield
    except BaseException as error:
        done.set()
        lost = _lost_a_worker(error, workers)
        for process in workers:
            process.kill()
        if lost:
            raise RecipeError(_WORKER_DIED) from error
        raise
    finally:
        done.set()
        if workers or owns_group:
            _leave_group()
        for process in workers:
            process.join()
        os.environ.clear()
        os.environ.update(environment)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _start_workers(processes: int, worker: Callable[..., object], args: Any) -> list[BaseProcess]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=str(processes), RANK="0", LOCAL_RANK="0")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // processes))

    # A fork server imports torch and Lightning once, for every rank of every run of a sweep.
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # The host's name may not resolve.
        context.set_forkserver_preload([worker.__module__])
    workers = []
    for rank in range(1, processes):
        environment = {**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        setup = (environment, torch.get_num_threads(), worker, args)
        workers.append(context.Process(target=_run_worker, args=setup))
        workers[-1].start()
    return workers


def _run_worker(
    environment: dict[str, str], threads: int, worker: Callable[..., object], args: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Until training starts, rank 0 answers Ctrl-C.
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        worker(*args)
    except (RecipeError, StoppedError, KeyboardInterrupt):
        return  # Rank 0 has the same error, and reports it.
    finally:
        _leave_group()


def _is_in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _leave_group() -> None:
    if _is_in_group():
        torch.distributed.destroy_process_group()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _sentinels(workers: list[BaseProcess]) -> list[int]:
    return [process.sentinel for process in workers]


def _lost_a_worker(error: BaseException, workers: list[BaseProcess]) -> bool:
    """If so, the cause is in the worker's own traceback, not in the broken connection's."""
    about_group = re.search("gloo|nccl|connection", str(error), re.IGNORECASE)
    return bool(workers and about_group and wait(_sentinels(workers), timeout=2))


def _watch_workers(workers: list[BaseProcess], done: threading.Event) -> None:
    """Rank 0 can wait for a dead worker for ever, and in a call that no signal interrupts."""
    wait(_sentinels(workers))
    if not done.wait(_GRACE_SECONDS) and any(process.exitcode for process in workers):
        print(f"fusezoo-train: {_WORKER_DIED}", file=sys.stderr)
        os._exit(1)
