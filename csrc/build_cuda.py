"""Builds the CUDA library, which needs nvcc and no GPU. `python -m csrc.build_cuda`: in place."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from csrc import build as native
from csrc import driver
from csrc.build import BuildError

DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
_OLDEST = 75
# The family names that torch accepts in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "Maxwell": "5.0",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def find_nvcc() -> Path | None:
    """The toolkit that CUDA_HOME or CUDA_PATH names, else the one on PATH, else the usual one."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        found = shutil.which("nvcc", path=Path(home, "bin"))
    else:
        found = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    return Path(found) if found else None


def _nvcc() -> str:
    if nvcc := find_nvcc():
        return str(nvcc)
    raise BuildError(
        "fusezoo's CUDA kernels need nvcc: put it on PATH with CUDA_HOME unset, set CUDA_HOME to "
        "the folder that holds bin/nvcc, or set FUSEZOO_CUDA=0 to do without them"
    )


def toolkit_release() -> tuple[int, int]:
    major, minor = re.findall(r"release (\d+)\.(\d+)", native.run([_nvcc(), "--version"]))[0]
    return int(major), int(minor)


def wanted() -> bool:
    """FUSEZOO_CUDA decides if it is set; otherwise it takes nvcc and a CUDA build of torch."""
    forced = os.environ.get("FUSEZOO_CUDA", "")
    if forced not in ("", "0", "1"):
        raise BuildError(f"FUSEZOO_CUDA must be 0 or 1, got {forced!r}")
    if forced:
        return forced == "1"
    return find_nvcc() is not None and (native.torch_dir() / "lib/libtorch_cuda.so").exists()


def check_driver() -> None:
    """Refuses to spend minutes on a library that this machine could not run."""
    if 0 < (supported := driver.cuda_major()) < (needed := toolkit_release()[0]):
        raise BuildError(
            f"{_nvcc()} is of CUDA {needed}, but the driver runs only CUDA {supported}: set "
            f"CUDA_HOME to a CUDA {supported} toolkit, or FUSEZOO_CUDA=1 to build all the same"
        )


def compilable_architectures() -> list[int]:
    return sorted(map(int, re.findall(r"sm_(\d+)", native.run([_nvcc(), "--list-gpu-code"]))))


def architecture_list() -> str:
    """What to build for, in the syntax of TORCH_CUDA_ARCH_LIST."""
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if asked not in ("", "native"):
        return asked
    visible = [10 * major + minor for major, minor in driver.visible_capabilities()]
    # A GPU that this nvcc does not know yet runs the PTX of the newest one before it.
    known = compilable_architectures()
    chosen = {max(n for n in known if n <= gpu) for gpu in visible if gpu >= max(_OLDEST, known[0])}
    if not chosen:
        return DEFAULT_ARCHITECTURES
    return " ".join(f"{n // 10}.{n % 10}" for n in sorted(chosen)) + "+PTX"


def gencode_flags(architectures: str) -> list[str]:
    for family, members in _FAMILIES.items():
        architectures = architectures.replace(family, members)
    with_ptx: dict[str, bool] = {}
    for entry in architectures.replace(";", " ").split():
        parts = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)*", entry)
        if parts is None:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has {entry!r}: expected the like of 8.6+PTX")
        major, minor, suffix, ptx = parts.groups()
        # Lists are often set for a whole image, so entries for older GPUs are passed over.
        if int(major + minor) >= _OLDEST:
            name = major + minor + suffix
            with_ptx[name] = with_ptx.get(name, False) or bool(ptx)
    if not with_ptx:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is {architectures!r}: fusezoo needs 7.5 or later")
    return [
        f"-gencode=arch=compute_{name},code="
        + (f"[sm_{name},compute_{name}]" if ptx else f"sm_{name}")
        for name, ptx in with_ptx.items()
    ]


def kernel_unit(source: Path, objects: Path, flags: Sequence[str]) -> native.Unit:
    # The last word of CXX that is no flag is the compiler itself, behind any ccache.
    host = [word for word in native.compiler() if not word.startswith("-")][-1]
    command = [
        _nvcc(),
        *("-ccbin", host, "-std=c++17", "-O3", f"-I{native.CSRC}", "--expt-relaxed-constexpr"),
        "-Xcompiler=-fPIC,-fvisibility=hidden,-fvisibility-inlines-hidden",
        "-Xptxas=-v",  # each kernel's registers and spills, in the object's log
        *flags,
    ]
    return native.Unit(source, native.object_path(objects, source), command)


def kernel_sources() -> list[Path]:
    return sorted(native.CSRC.glob("*/*.cu"))


def _library_flags() -> list[str]:
    """Asks nvcc where its runtime is: the command on PATH may be a link or a wrapper script."""
    report = native.run([_nvcc(), "--dryrun", "-c", "any.cu"])
    settings = dict(re.findall(r"^#\$ (TOP|LIBRARIES)=(.*)$", report, re.MULTILINE))
    return [
        *shlex.split(settings.get("LIBRARIES", "")),
        f"-L{settings.get('TOP', '/usr')}/lib",  # where the toolkit from PyPI keeps it
        # Static and hidden, so that it need not match, and cannot disturb, the runtime of torch.
        *("-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-pthread"),
        # libtorch brings in libtorch_cuda, which has the stream functions, where there is one.
        *("-Wl,--no-as-needed", "-ltorch"),
    ]


def link(kernels: Sequence[Path], gencode: Sequence[str], output_dir: Path) -> Path:
    objects = native.BUILD / "cuda"
    codes = [code for flag in gencode for code in re.findall(r"\w+", flag.partition(",code=")[2])]
    versions = kernel_unit(
        native.CSRC / "cuda/toolkit/versions.cpp",
        objects,
        [f'-DFUSEZOO_CUDA_CODE="{" ".join(codes)}"', "-Wno-deprecated-gpu-targets"],
    )
    glue = native.compile_all(
        [*native.glue_units(native.CSRC / "cuda", objects, ["-DUSE_CUDA"], "*.cu"), versions]
    )
    return native.link([*glue, *kernels], output_dir / "libfusezoo_cuda.so", _library_flags())


def build(output_dir: Path) -> Path:
    flags = gencode_flags(architecture_list())
    units = [kernel_unit(source, native.BUILD / "cuda", flags) for source in kernel_sources()]
    return link(native.compile_all(units), flags, output_dir)


if __name__ == "__main__":
    try:
        build(native.ROOT / "ops")
    except BuildError as failure:
        sys.exit(str(failure))
