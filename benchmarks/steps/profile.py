"""Where a step's time and memory go, by torch's profiler."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop

BETWEEN_OPS = "Python and autograd"
_PRODUCT = re.compile(r"aten::(b?add)?b?mm_?$|mkldnn::_linear|convolution")
_ATTENTION = re.compile(r"::.*attention")


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that it holds beyond what was there. Kernels take scratch from torch too."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0))


def kept_for_backward(model: nn.Module, forward: Callable[[], object]) -> int:
    """The memory that one forward pass keeps alive for backward, apart from the parameters."""
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def time_shares(step: Callable[[], object]) -> dict[str, float]:
    """Each op's own share of one step, largest first."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        step()
        microseconds = (time.perf_counter() - start) * 1e6
    spent: Counter[str] = Counter()
    for event in profiler.key_averages():
        if re.match(r"(?!autograd|torch)\w+::", event.key):
            spent[event.key] += event.self_cpu_time_total
    spent[BETWEEN_OPS] = round(microseconds - spent.total())
    return {name: own / microseconds for name, own in spent.most_common()}


def outside_products(shares: dict[str, float]) -> float:
    return 1 - sum(share for name, share in shares.items() if _PRODUCT.search(name))


def in_attention(shares: dict[str, float]) -> float:
    """An attention kernel has products inside it, which the profiler cannot tell apart."""
    return sum(share for name, share in shares.items() if _ATTENTION.search(name))
