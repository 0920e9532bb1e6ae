"""Finds a library's kernels and shared variables, by the marks of include/cuda_runtime.h."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from csrc.build import run

_KERNEL_MARK = 32  # or, under __launch_bounds__, twice the bound rounded up to a power of two
_SHARED_MARK = 65536


@dataclass(frozen=True)
class Symbol:
    name: str
    offset: int
    size: int
    section: str | None = None
    alignment: int = 1

    @property
    def is_kernel(self) -> bool:
        return self.section == "text" and self.alignment >= _KERNEL_MARK

    @property
    def is_shared(self) -> bool:
        return self.section == "bss" and self.alignment == _SHARED_MARK

    @property
    def thread_bound(self) -> int | None:
        return self.alignment // 2 if self.alignment > _KERNEL_MARK else None


def read_symbols(library: Path, objects: Sequence[Path]) -> list[Symbol]:
    """Every sized symbol of `library`, in address order. Marks come from `objects`."""
    sections = (
        run(["readelf", "--section-headers", "--wide", *map(str, objects)]) if objects else ""
    )
    marks = {
        name: (section, int(alignment))
        for section, name, alignment in re.findall(r"\] \.(text|bss)\.(\S+) .* (\d+)\n", sections)
    }
    table = run(["nm", "--defined-only", "--print-size", "--numeric-sort", str(library)])
    return [
        Symbol(name, int(offset, 16), int(size, 16), *marks.get(name, ()))
        for offset, size, name in re.findall(r"^(\w+) (\w+) \w (\S+)$", table, re.MULTILINE)
    ]
