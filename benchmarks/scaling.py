"""How time and memory grow at ten times the size, and what a second thread gains."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import bias_gelu, dropout, layer_norm, residual_bias, residual_norm, rms_norm
from benchmarks.case import RowOp, forward_backward
from benchmarks.timing import interleaved
from fusezoo.ops import slogdet
from fusezoo.optim import MergedMomentum

Run = Callable[[], object]

_CPU = torch.device("cpu")
# 32 MB a tensor, so that the cache does not favour the smaller size.
_ELEMENTS = 2**23
_WIDTH, _ORDER = 1024, 16


@dataclass(frozen=True)
class Scaling:
    op: str
    time_growth: float
    memory_growth: float | None  # None for an op that allocates nothing
    thread_gain: float


def _row_op(op: RowOp, elements: int) -> Run:
    operands = op.operands(elements // _WIDTH, _WIDTH, torch.float32, _CPU)
    return partial(forward_backward, op.ours, *operands)


def _slogdet(elements: int) -> Run:
    matrices = torch.randn(elements // _ORDER**2, _ORDER, _ORDER, requires_grad=True)
    grad = torch.ones(len(matrices))
    return partial(forward_backward, lambda x: slogdet(x).logabsdet, [matrices], [grad])


def _momentum(elements: int) -> Run:
    params = [torch.randn(2**16, requires_grad=True) for _ in range(elements // 2**16)]
    for param in params:
        param.grad = torch.randn_like(param)
    return MergedMomentum(params).step


def _allocated_bytes(run: Run) -> int:
    """Kernels take their scratch from torch too, so the profiler sees all of it."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def _on_threads(count: int, run: Run) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    run()
    torch.set_num_threads(before)


def measure_scaling(seconds: float) -> Iterator[Scaling]:
    modules = (layer_norm, rms_norm, residual_bias, residual_norm, bias_gelu, dropout)
    builders: dict[str, Callable[[int], Run]] = {
        module.OP.name: partial(_row_op, module.OP) for module in modules
    }
    for name, build in {**builders, "slogdet": _slogdet, "MergedMomentum": _momentum}.items():
        small, large = build(_ELEMENTS), build(10 * _ELEMENTS)
        runs = {
            "one thread": partial(_on_threads, 1, small),
            "small": partial(_on_threads, 2, small),
            "large": partial(_on_threads, 2, large),
        }
        one, two, ten = (timing.median for timing in interleaved(runs, seconds, _CPU).values())
        memory = _allocated_bytes(small)
        growth = _allocated_bytes(large) / memory if memory > _ELEMENTS else None
        yield Scaling(name, ten / two, growth, one / two)
