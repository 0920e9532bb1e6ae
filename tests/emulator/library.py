"""A loaded emulator library, and the controls of its runtime."""

import ctypes
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from csrc.build import run
from tests.emulator.symbols import read_symbols


class Library:
    def __init__(self, path: Path, kernel_objects: Sequence[Path]) -> None:
        self.path = path
        torch.ops.load_library(str(path))
        self._runtime = ctypes.CDLL(str(path))
        self._runtime.emulator_take_fault.restype = ctypes.c_char_p

        symbols = read_symbols(path, kernel_objects)
        anchor = next(symbol for symbol in symbols if symbol.name == "emulator_seed")
        self._base = ctypes.cast(self._runtime.emulator_seed, ctypes.c_void_p).value - anchor.offset
        self._kernels = [symbol for symbol in symbols if symbol.is_kernel]
        for kernel in self._kernels:
            self._runtime.emulator_declare_kernel(
                self._address(kernel), kernel.thread_bound or 1024
            )
        for symbol in symbols:
            if symbol.is_shared:
                size = ctypes.c_size_t(symbol.size)
                self._runtime.emulator_declare_shared(self._address(symbol), size)

    def _address(self, symbol):
        return ctypes.c_void_p(self._base + symbol.offset)

    def seed(self, seed: int) -> None:
        """Fixes the orders to come. The next is forward, backward, shuffled for 0, 1, 2."""
        self._runtime.emulator_seed(ctypes.c_uint32(seed))

    def take_fault(self) -> str:
        """The latest fault not yet taken, with its place in the source, or an empty string."""
        fault = self._runtime.emulator_take_fault().decode()
        if code := re.search(r"code (0x\w+)", fault):
            call = hex(int(code[1], 16) - self._base - 1)
            fault += "\n" + run(["addr2line", "-Cfip", "-e", str(self.path), call])
        return fault

    def widest_blocks(self) -> dict[str, int]:
        """For each kernel instantiation, the most threads a block has had: 0 if it never ran."""
        widest: dict[str, int] = {}
        for kernel in self._kernels:
            threads = self._runtime.emulator_widest_block(self._address(kernel))
            # A kernel in a header has one copy for each file that includes it.
            widest[kernel.name] = max(threads, widest.get(kernel.name, 0))
        return widest

    def thread_bounds(self) -> dict[str, int | None]:
        return {kernel.name: kernel.thread_bound for kernel in self._kernels}
