"""Asks NVIDIA's driver itself. The torch of a build may be one that this driver cannot run."""

import ctypes

LIBRARY = "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def _ask(function: str, *arguments: int) -> int:
    """0 without a driver, or if the call fails."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return 0
    answer = ctypes.c_int()
    driver.cuInit(0)
    return 0 if getattr(driver, function)(ctypes.byref(answer), *arguments) else answer.value


def cuda_major() -> int:
    """The newest major release of CUDA that the driver runs, or 0."""
    return _ask("cuDriverGetVersion") // 1000


def visible_capabilities() -> list[tuple[int, int]]:
    gpus = [_ask("cuDeviceGet", index) for index in range(_ask("cuDeviceGetCount"))]
    found = {
        (
            _ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, gpu),
            _ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, gpu),
        )
        for gpu in gpus
    }
    return sorted(found)
