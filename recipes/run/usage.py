"""What a run used: kernels and memory."""

import contextlib
import re
import sys
from collections import Counter
from pathlib import Path

import torch

from fusezoo.ops._core import native


def kernel_calls() -> Counter[str]:
    """Calls by kernel name since the process started."""
    calls: Counter[str] = Counter()
    for (name, _), count in native.kernel_calls().items():
        calls[name] += count
    return calls


def backend(device: torch.device) -> str:
    return native.backend(device)


def reset_peak_memory(device: torch.device) -> None:
    """The runs of a sweep share a process, and each needs a peak of its own."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux's code for "reset the peak"


def peak_memory_bytes(device: torch.device) -> int:
    """Allocated by torch on a CUDA device; resident in this process otherwise."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        if peak := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(peak[1]) * 1024
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
