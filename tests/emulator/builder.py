"""Compiles .cu files with the host compiler, against the stand-in for CUDA in include/."""

from collections.abc import Sequence
from pathlib import Path

from csrc import build as native
from tests.emulator.library import Library

FOLDER = Path(__file__).parent
OBJECTS = native.BUILD / "emulator"

_INCLUDES = [f"-I{FOLDER / 'include'}", "-fcf-protection=none"]
_KERNEL_FLAGS = [
    *("-x", "c++", "-include", "cuda_runtime.h", "-O1", "-g1", "-Wno-unknown-pragmas"),
    # Fuses multiplies with adds, as nvcc does.
    *("-march=native", "-fexpensive-optimizations", "-fno-math-errno"),
    # A hook at each access (runtime/memory.cpp), and no access that the source does not make.
    *("-fsanitize=thread,alignment", "-fno-sanitize-recover=alignment", "-fno-tree-loop-im"),
    *("--param=tsan-instrument-func-entry-exit=0", "-fno-ipa-reference", "-fno-strict-aliasing"),
    # A section for each kernel and shared variable, whose alignment marks it (symbols.py).
    *("-ffunction-sections", "-fdata-sections", "-falign-functions=1"),
]


def op_folders(names: Sequence[str] = ()) -> list[Path]:
    folders = {source.parent.name: source.parent for source in native.CSRC.glob("*/*.cu")}
    if unknown := set(names) - set(folders):
        raise native.BuildError(f"no CUDA kernels in {sorted(unknown)}: try {sorted(folders)}")
    return [folders[name] for name in sorted(names or folders)]


def _units(sources: Sequence[Path], flags: Sequence[str]) -> list[native.Unit]:
    command = [*native.host_command(), *_INCLUDES, *flags]
    return [native.Unit(path, native.object_path(OBJECTS, path), command) for path in sources]


def build(name: str, folders: Sequence[Path]) -> Library:
    """One library from the op.cpp and .cu files of `folders`."""
    runtime = _units(sorted(FOLDER.glob("runtime/*.cpp")), ["-O2"])
    kernels = _units(
        [path for each in folders for path in sorted(each.glob("*.cu"))], _KERNEL_FLAGS
    )
    common = [
        unit
        for unit in native.glue_units(FOLDER, OBJECTS, ["-O0"])
        if unit.source.parent.name == "common"
    ]
    ops = [
        native.Unit(path, native.object_path(OBJECTS, path), common[0].command)
        for folder in folders
        for path in folder.glob("op.cpp")
    ]
    # The linker keeps the first copy of an inline function. The runtime needs its own, without
    # hooks; kernels need theirs, with.
    objects = native.compile_all([*runtime, *kernels, *common, *ops])
    path = native.link(objects, OBJECTS / f"libfusezoo_{name}.so")
    return Library(path, [unit.output for unit in kernels])
