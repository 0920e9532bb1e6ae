"""What nvcc makes of each kernel. `python -m tests.cuda.compiled [OP ...] [--arch 90]` lists it."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from csrc import build as native
from csrc import build_cuda
from tests.cuda.names import readable

ARCHITECTURES = (75, 80, 90, 100)
_SIXTEEN_BYTES = r"\.global\S*\.(?:v4\.[a-z]32|v2\.[a-z]64|v8\.[a-z]16|b128)"


@dataclass(frozen=True)
class Kernel:
    op: str
    name: str
    registers: int
    stack_bytes: int
    spilled_bytes: int
    ptx: str

    @property
    def wide_loads(self) -> int:
        return len(re.findall(r"\bld" + _SIXTEEN_BYTES, self.ptx))

    @property
    def wide_stores(self) -> int:
        return len(re.findall(r"\bst" + _SIXTEEN_BYTES, self.ptx))


def _kept(unit_output: Path) -> Path:
    return unit_output.with_suffix(".kept")


def unit_for(source: Path, architecture: int) -> native.Unit:
    """As the library's own build, but it keeps the PTX."""
    objects = native.BUILD / "cuda" / f"sm_{architecture}"
    kept = _kept(native.object_path(objects, source))
    kept.mkdir(parents=True, exist_ok=True)
    flags = build_cuda.gencode_flags(f"{architecture // 10}.{architecture % 10}")
    return build_cuda.kernel_unit(source, objects, [*flags, "--keep", f"--keep-dir={kept}"])


def read_kernels(unit: native.Unit) -> list[Kernel]:
    """The kernels of a compiled unit. What a kernel calls out of line counts as its own."""
    ptx = (_kept(unit.output) / f"{unit.source.stem}.ptx").read_text()
    functions = re.split(r"^(?:\.\w+ )*(?=\.entry |\.func)", ptx, flags=re.MULTILINE)
    bodies = {found[1]: text for text in functions if (found := re.match(r"\.entry (\w+)", text))}
    log = unit.output.with_name(f"{unit.output.name}.log").read_text()
    reports = dict(
        re.findall(r"Compiling entry function '(\w+)'(.*?)(?=Compiling entry|\Z)", log, re.S)
    )
    if set(reports) != set(bodies):
        raise native.BuildError(f"ptxas and the PTX disagree on the kernels of {unit.source}")

    def largest(pattern, mangled):
        return max(map(int, re.findall(pattern, reports[mangled])))

    return [
        Kernel(
            unit.source.parent.name,
            name,
            registers=largest(r"Used (\d+) registers", mangled),
            stack_bytes=largest(r"(\d+) bytes stack frame", mangled),
            spilled_bytes=largest(r"(\d+) bytes spill stores", mangled),
            ptx=bodies[mangled],
        )
        for mangled, name in zip(reports, readable(list(reports)), strict=True)
    ]


def compile_kernels(sources: Sequence[Path], architecture: int) -> list[Kernel]:
    units = [unit_for(source, architecture) for source in sources]
    native.compile_all(units)
    return [kernel for unit in units for kernel in read_kernels(unit)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="folders of csrc/; all of them by default")
    parser.add_argument("--arch", type=int, default=90)
    options = parser.parse_args()
    sources = build_cuda.kernel_sources()
    if unknown := set(options.ops) - {source.parent.name for source in sources}:
        parser.error(f"no CUDA kernels in {sorted(unknown)}")
    chosen = [path for path in sources if path.parent.name in options.ops] or sources
    try:
        kernels = compile_kernels(chosen, options.arch)
    except native.BuildError as failure:
        sys.exit(str(failure))
    print("registers  stack  spill  16-byte loads, stores")
    for each in sorted(kernels, key=lambda kernel: (kernel.op, kernel.name)):
        print(
            f"{each.registers:9} {each.stack_bytes:6} {each.spilled_bytes:6} "
            f"{each.wide_loads:6} {each.wide_stores:6}  {each.op}: {each.name}"
        )


if __name__ == "__main__":
    main()
