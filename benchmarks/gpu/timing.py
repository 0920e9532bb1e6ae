"""Times what the GPU does apart from what the host spends on asking for it."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Run = Callable[[], object]

_ROUNDS = 7
_SAMPLE_SECONDS = 2e-3
_MOST_CALLS = 10  # or their launches would fill the driver's queue, and the host would wait
_LONGEST_KERNELS = 20e-3  # so would one call that takes longer, and its wall time has to do
_CYCLES_A_SECOND = 3e9  # more than any GPU's clock


@dataclass(frozen=True)
class Cost:
    kernel: float  # seconds on the GPU, when it never has to wait for the host
    call: float  # seconds that the host takes to queue the work
    wall: float  # seconds a call, when calls follow each other
    peak: int  # bytes allocated beyond those that were there before


def _on_host(run: Run, calls: int, wait: Run) -> tuple[float, float]:
    """The seconds a call until the last one returns, and until its work is done."""
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    queued = time.perf_counter()
    wait()
    return (queued - start) / calls, (time.perf_counter() - start) / calls


def _on_gpu(run: Run, calls: int, call_seconds: float) -> float:
    """The GPU idles until all the calls are queued. Unlike a graph, this takes any function."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int((calls + 1) * call_seconds * _CYCLES_A_SECOND))
    run()  # leaves the cache as each timed call finds it
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def _peak_bytes(run: Run) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def costs(runs: Mapping[str, Run], device: torch.device) -> dict[str, Cost]:
    """Medians over turns. A rehearsal on the CPU times one call, which stands for all three."""
    if device.type != "cuda":
        times = {name: _on_host(run, 1, lambda: None)[1] for name, run in runs.items()}
        return {name: Cost(seconds, seconds, seconds, 0) for name, seconds in times.items()}
    wait, calls = torch.cuda.synchronize, {}
    for name, run in runs.items():
        _on_host(run, 2, wait)  # compiles, and makes an optimizer's state
        calls[name] = min(_MOST_CALLS, 3 + int(_SAMPLE_SECONDS / _on_host(run, 1, wait)[1]))
    samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            call, wall = _on_host(run, calls[name], wait)
            brief = wall < _LONGEST_KERNELS
            samples[name].append((_on_gpu(run, calls[name], call) if brief else wall, call, wall))
    found = {}
    for name, run in runs.items():
        kernel, call, wall = map(statistics.median, zip(*samples[name], strict=True))
        found[name] = Cost(kernel, call, wall, _peak_bytes(run))
    return found
