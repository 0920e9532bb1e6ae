"""Loads the compiled libraries, and keeps track of the backend in force."""

import ctypes
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fusezoo.ops._core.cuda_support import obstacle_here
from fusezoo.ops._core.private import when_cuda_starts

_ISAS = ("baseline", "avx2", "avx512")
_FOLDER = Path(__file__).parents[1]
CURES = {
    "cpu": "Reinstall fusezoo with a C++17 compiler present, or run `make build` in a checkout.",
    "cuda": (
        "Reinstall fusezoo on this machine with FUSEZOO_CUDA=1, and on PATH an nvcc whose major "
        "release the driver supports (add --no-cache-dir to pip)."
    ),
}

libraries: dict[str, ctypes.CDLL] = {}
failures: dict[str, str] = {}  # why a library did not load, or cannot run
_warned: set[str] = set()

# The backend of each device type whose kernels are in use.
active: dict[str, str] = {}
forced_reference = False


def load(name: str, path: Path) -> None:
    torch.ops.load_library(str(path))
    libraries[name] = ctypes.CDLL(str(path))
    libraries[name].fusezoo_kernel_calls.restype = ctypes.c_char_p


def kernel_calls() -> Counter[tuple[str, str]]:
    """How often each (kernel, backend) has run in this process. Subtract two readings."""
    calls: Counter[tuple[str, str]] = Counter()
    for library in libraries.values():
        for line in library.fusezoo_kernel_calls().decode().splitlines():
            kernel, ran_on, count = line.split()
            calls[kernel, ran_on] += int(count)
    return +calls


def backend(device: torch.device | str = "cpu") -> str:
    """The path that plain tensors on `device` take: an instruction set, cuda or reference."""
    return active.get(torch.device(device).type, "reference")


def cpu_backends() -> tuple[str, ...]:
    """The paths that this CPU can take, slowest first."""
    count = libraries["cpu"].fusezoo_best_isa() + 1 if "cpu" in libraries else 0
    return ("reference", *_ISAS[:count])


def _select(name: str | None) -> None:
    global forced_reference
    available = cpu_backends()
    if name is not None and name not in available:
        cause = f" ({failures['cpu']})" if "cpu" in failures else ""
        kind = RuntimeError if name in _ISAS else ValueError
        raise kind(
            f"FUSEZOO_BACKEND={name} is not available{cause}: choose from {', '.join(available)}"
        )
    forced_reference = name == "reference"
    active.clear()
    if "cpu" in libraries and not forced_reference:
        active["cpu"] = name or available[-1]
        libraries["cpu"].fusezoo_set_isa(_ISAS.index(active["cpu"]))
    if "cuda" in libraries and "cuda" not in failures and not forced_reference:
        active["cuda"] = "cuda"


@contextmanager
def forced_backend(name: str) -> Iterator[None]:
    """Acts as FUSEZOO_BACKEND=name for a while, in every thread."""
    before = "reference" if forced_reference else active.get("cpu")
    _select(name)
    try:
        yield
    finally:
        _select(before)


def warn_if_missing(device_type: str) -> None:
    if device_type in failures and device_type not in _warned and not forced_reference:
        _warned.add(device_type)
        warnings.warn(
            f"fusezoo has no {device_type.upper()} kernels and uses slower plain torch ops: "
            f"{failures[device_type]}. {CURES[device_type]}",
            RuntimeWarning,
            stacklevel=2,
        )


def _check_gpus() -> None:
    if cause := obstacle_here(libraries["cuda"]):
        failures["cuda"] = f"{libraries['cuda']._name} cannot launch: {cause}"
        active.pop("cuda", None)


def _start() -> None:
    for name in ("cpu", "cuda") if torch.version.cuda else ("cpu",):
        path = _FOLDER / f"libfusezoo_{name}.so"
        if not path.exists():
            failures[name] = f"{path} was not built"
            continue
        try:
            load(name, path)
        except OSError as error:
            failures[name] = f"{path} did not load: {error.__cause__ or error}"
    _select(os.environ.get("FUSEZOO_BACKEND") or None)
    if "cuda" in libraries:
        when_cuda_starts(_check_gpus)  # before the first CUDA tensor, and not at import
    # Missing CUDA kernels are news only to someone who brings a CUDA tensor.
    warn_if_missing("cpu")


_start()
