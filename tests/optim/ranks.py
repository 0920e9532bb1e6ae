"""Two gloo processes on this machine."""

import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist


def _run_rank(rank, check, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    check()
    dist.destroy_process_group()


def on_two_ranks(check, folder):
    if not dist.is_gloo_available():
        pytest.skip("needs gloo")
    torch.multiprocessing.spawn(_run_rank, (check, folder / "store"), nprocs=2)
