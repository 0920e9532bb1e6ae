"""Builds the CPU library. `python -m csrc.build` builds it in place, recompiling what changed."""

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from csrc.find_torch import REQUIREMENT, find_torch

CSRC = Path(__file__).resolve().parent
ROOT = CSRC.parent
BUILD = ROOT / "build"

KERNEL_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
# GCC 12 sees uninitialised values in its own AVX-512 headers.
KERNEL_FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_X86_FLAGS = {
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}
ISA_FLAGS = {"baseline": [], **(_X86_FLAGS if platform.machine() == "x86_64" else {})}


class BuildError(RuntimeError):
    """A compiler is missing or has failed."""


@dataclass(frozen=True)
class Unit:
    """One source file, the object it becomes, and the compiler command without those two."""

    source: Path
    output: Path
    command: Sequence[str]


def torch_dir() -> Path:
    if folder := find_torch():
        return folder
    raise BuildError(f"fusezoo compiles against torch's headers: install {REQUIREMENT} first")


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def host_command() -> list[str]:
    visibility = ["-fvisibility=hidden", "-fvisibility-inlines-hidden"]
    return [*compiler(), "-std=c++17", "-fPIC", *visibility, "-Wall", f"-I{CSRC}"]


def glue_units(
    target_dir: Path, objects: Path, flags: Sequence[str] = (), kernels: str = "cpu*.cpp"
) -> list[Unit]:
    """The files that include torch, compiled against the `target.h` in `target_dir`.

    An op is left out unless its folder has files that match `kernels`.
    """
    command = [
        *host_command(),
        "-O2",
        f"-I{target_dir}",
        *("-isystem", str(torch_dir() / "include")),
        "-DTORCH_TARGET_VERSION=0x020b000000000000",  # the stable ABI of torch 2.11
        *flags,
    ]
    ops = [source for source in CSRC.glob("*/op.cpp") if any(source.parent.glob(kernels))]
    sources = [*ops, *CSRC.glob("common/*.cpp"), *target_dir.glob("*.cpp")]
    return [Unit(source, object_path(objects, source), command) for source in sorted(sources)]


def object_path(objects: Path, source: Path) -> Path:
    return objects / f"{source.parent.name}.{source.name}.o"


def run(command: Sequence[str]) -> str:
    """Runs a compiler and returns what it printed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run {command[0]} (CXX chooses the compiler): {error}") from error
    if done.returncode:
        raise BuildError(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def _make(output: Path, command: Sequence[str], inputs: Sequence[Path]) -> None:
    """Runs `command -o output` if the command or an input has changed. Keeps its messages."""
    stamp = output.with_name(f".{output.name}.command")
    line = shlex.join(command)
    if output.exists() and stamp.exists() and stamp.read_text() == line and inputs:
        built = output.stat().st_mtime_ns
        if all(path.exists() and path.stat().st_mtime_ns <= built for path in inputs):
            return
    output.parent.mkdir(parents=True, exist_ok=True)
    # A rename leaves no half-written file, and spares processes that have the old library mapped.
    partial = output.with_name(f".{os.getpid()}.{output.name}")
    messages = run([*command, "-o", str(partial)])
    output.with_name(f"{output.name}.log").write_text(messages)
    if "warning" in messages:
        print(messages, file=sys.stderr)
    partial.replace(output)
    stamp.write_text(line)


def _compile(unit: Unit) -> Path:
    depfile = unit.output.with_suffix(".d")
    rule = depfile.read_text().partition(": ")[2] if depfile.exists() else ""
    inputs = [Path(name) for name in shlex.split(rule.replace("\\\n", " "))]
    command = [*unit.command, "-MMD", "-MF", str(depfile), "-MT", "object", "-c", str(unit.source)]
    _make(unit.output, command, inputs)
    return unit.output


def compile_all(units: Sequence[Unit]) -> list[Path]:
    """Compiles the stale units, MAX_JOBS at a time. Messages land in `<object>.log`."""
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        return list(pool.map(_compile, units))


def link(objects: Sequence[Path], library: Path, flags: Sequence[str] = ()) -> Path:
    """Links in the build folder, then puts the library in its place if it differs."""
    linked = objects[0].parent / library.name
    # No rpath: torch is loaded first, and its libraries are then found by name.
    torch_flags = [f"-L{torch_dir() / 'lib'}", *flags, "-ltorch_cpu"]
    _make(linked, [*compiler(), "-shared", *map(str, objects), *torch_flags], objects)
    if not library.exists() or library.read_bytes() != linked.read_bytes():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_name(f".{os.getpid()}.{library.name}")
        partial.write_bytes(linked.read_bytes())
        partial.replace(library)
    return library


def kernel_units() -> list[Unit]:
    return [
        Unit(
            source,
            object_path(BUILD / "cpu" / isa, source),
            [*host_command(), *KERNEL_FLAGS, *flags, f"-DFUSEZOO_TARGET={isa}"],
        )
        for isa, flags in ISA_FLAGS.items()
        for source in sorted(CSRC.glob("*/cpu*.cpp"))
    ]


def build(output_dir: Path) -> Path:
    units = [*glue_units(CSRC / "cpu", BUILD / "cpu"), *kernel_units()]
    return link(compile_all(units), output_dir / "libfusezoo_cpu.so")


if __name__ == "__main__":
    try:
        build(ROOT / "ops")
    except BuildError as failure:
        sys.exit(str(failure))
