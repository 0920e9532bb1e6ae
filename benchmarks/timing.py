"""Interleaved timing, so that a noisy machine disturbs every contender alike."""

import ctypes
import gc
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from fusezoo.ops._core import native

_SHORTEST_SAMPLE = 2e-3  # seconds
_LEAST_ROUNDS = 9
# A call shorter than this feels what its predecessor left in the cache.
_CACHE_BOUND = 30e-3


@dataclass(frozen=True)
class Timing:
    median: float  # seconds a call
    spread: float  # the interquartile range, as a share of the median


def describe_setting(threads: int) -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = name[1] if name else platform.machine()
    return f"{processor}, {native.backend()}, {threads} threads, torch {torch.__version__}"


def keep_freed_memory() -> bool:
    """Gives every contender the same memory: glibc keeps what is freed, and no page is huge."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        return False
    trim_threshold, mmap_max, disable_huge_pages = -1, -4, 41
    libc.prctl(disable_huge_pages, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return bool(libc.mallopt(mmap_max, 0) and libc.mallopt(trim_threshold, 2**31 - 1))


def _seconds(run: Callable[[], object], calls: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def interleaved(
    runs: Mapping[str, Callable[[], object]], seconds: float, device: torch.device
) -> dict[str, Timing]:
    """Times the contenders in shuffled turns, for about `seconds` in all."""
    once = {}
    for name, run in runs.items():
        _seconds(run, 2, device)  # compiles, and grows the heap
        once[name] = _seconds(run, 1, device)
    warm_up = min(once.values()) < _CACHE_BOUND
    samples: dict[str, list[float]] = {name: [] for name in runs}
    order, shuffle = list(runs), random.Random(0).shuffle
    gc.collect()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples[order[0]]) < _LEAST_ROUNDS:
        shuffle(order)
        for name in order:
            if warm_up:
                runs[name]()
            calls = 1 + int(_SHORTEST_SAMPLE / once[name])
            samples[name].append(_seconds(runs[name], calls, device))
    quartiles = {name: statistics.quantiles(times) for name, times in samples.items()}
    return {name: Timing(mid, (high - low) / mid) for name, (low, mid, high) in quartiles.items()}
