"""Whether the CUDA library can launch here. A trial launch would start a context on every GPU."""

import ctypes
import re
from collections.abc import Sequence

import torch


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _runs_on(code: str, capability: int) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on all later ones."""
    kind, number, suffix = re.findall(r"(sm|compute)_(\d+)([af]?)", code)[0]
    if suffix == "a":
        return capability == int(number)
    portable = kind == "compute" and not suffix
    return capability >= int(number) and (portable or capability // 10 == int(number) // 10)


def obstacle(codes: Sequence[str], toolkit: int, driver: int, gpus: dict[str, int]) -> str | None:
    """Why kernels from `toolkit` cannot run on one of `gpus`, which maps names to capabilities."""
    too_old = f"it was built with CUDA {_release(toolkit)}, but the driver has {_release(driver)}"
    if driver // 1000 < toolkit // 1000:
        return too_old
    for name, capability in gpus.items():
        usable = [code for code in codes if _runs_on(code, capability)]
        if not usable:
            return f"it has code for {', '.join(codes)}, and none for {name} (sm_{capability})"
        if driver < toolkit and not any(code.startswith("sm_") for code in usable):
            return f"{too_old}, and cannot compile its PTX for {name} (sm_{capability})"
    return None


def obstacle_here(library: ctypes.CDLL) -> str | None:
    library.fusezoo_cuda_code.restype = ctypes.c_char_p
    if not torch.cuda.is_available():
        return None
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return obstacle(
        library.fusezoo_cuda_code().decode().split(),
        library.fusezoo_cuda_toolkit(),
        library.fusezoo_cuda_driver(),
        {gpu.name: 10 * gpu.major + gpu.minor for gpu in gpus},
    )
