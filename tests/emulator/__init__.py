"""Runs the CUDA kernels on the CPU, each thread a fiber. See docs/cuda.md."""

import functools
import os
from pathlib import Path

from tests.emulator import builder
from tests.emulator.library import Library


@functools.cache
def library() -> Library:
    """Builds what changed, and loads it. FUSEZOO_EMULATE=op,op keeps to those folders of csrc/."""
    chosen = [name for name in os.environ.get("FUSEZOO_EMULATE", "").split(",") if name]
    return builder.build("_".join(["emulator", *chosen]), builder.op_folders(chosen))


def load() -> Path:
    """From here on, every op on CPU tensors runs its .cu code."""
    return library().path
