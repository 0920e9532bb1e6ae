"""Choosing a path, living without a library, and what fusezoo-doctor says of it."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import fusezoo
from csrc import build
from fusezoo.ops import _matmul
from fusezoo.ops._core import native

DOCTOR = ["-m", "fusezoo.doctor"]
TWO_CALLS = [
    "-Walways",
    "-c",
    "import torch; from fusezoo.ops import layer_norm\n"
    "for _ in 'ab': print(layer_norm(torch.tensor([1., 3.]), 2, eps=0).tolist())",
]


def python(arguments, cwd=None, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "FUSEZOO_BACKEND"}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=cwd, env={**inherited, **environment}, capture_output=True, text=True
    )


@pytest.fixture
def without_library(tmp_path):
    """A folder in which `import fusezoo` finds a copy that has no compiled library."""
    unwanted = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(fusezoo.__file__).parent, tmp_path / "fusezoo", ignore=unwanted)
    return tmp_path


def test_the_cpu_library_is_built_and_loaded():
    assert "cpu" in native.libraries, native.failures


@pytest.mark.parametrize("forced", ["", "baseline", "reference"])
def test_doctor_names_the_path_of_each_op(forced):
    done = python(DOCTOR, FUSEZOO_BACKEND=forced)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if " cpu " in line]
    assert {row[0] for row in rows} == {*fusezoo.ops.__all__, "MergedAdamW"}
    assert {(row[2], row[3]) for row in rows} == {(forced or native.cpu_backends()[-1], "ok,")}
    if forced != "reference":
        for dtype in ("float32", "bfloat16"):
            library = _matmul.describe(getattr(torch, dtype))
            assert f"{dtype} matrix products on the CPU: {library}\n" in done.stdout


def test_doctor_reports_an_op_that_raises_and_goes_on():
    broken = "import fusezoo.ops as o, fusezoo.doctor as d; del o.layer_norm; d.main()"
    done = python(["-c", broken])
    assert done.returncode == 1
    assert done.stdout.count("FAILED: AttributeError") == done.stdout.count("layer_norm  ") > 0
    assert "ok, error" in done.stdout
    assert "Traceback" not in done.stderr


def test_an_unknown_backend_is_an_error():
    done = python(DOCTOR, FUSEZOO_BACKEND="sse9")
    assert done.returncode == 1
    assert "FUSEZOO_BACKEND=sse9 is not available: choose from reference, baseline" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("content", "cause"), [(None, "was not built"), (b"x", "did not load")])
def test_without_a_library_there_is_one_warning_and_the_reference(without_library, content, cause):
    if content:
        (without_library / "fusezoo/ops/libfusezoo_cpu.so").write_bytes(content)
    done = python(TWO_CALLS, without_library)
    assert done.stdout.splitlines() == ["[-1.0, 1.0]"] * 2
    assert done.stderr.count("fusezoo has no CPU kernels") == 1
    assert cause in done.stderr
    assert "Reinstall" in done.stderr


def test_a_forced_kernel_never_falls_back(without_library):
    done = python(TWO_CALLS, without_library, FUSEZOO_BACKEND="baseline")
    assert done.returncode == 1
    assert "FUSEZOO_BACKEND=baseline is not available" in done.stderr


def test_doctor_fails_without_kernels(without_library):
    done = python(DOCTOR, without_library)
    assert done.returncode == 1
    assert "CPU library: not loaded" in done.stdout


def test_missing_cuda_kernels_are_reported_once(monkeypatch):
    monkeypatch.setitem(native.failures, "cuda", "it was not built")
    monkeypatch.setattr(native, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        native.warn_if_missing("cuda")
        native.warn_if_missing("cuda")
    assert ["FUSEZOO_CUDA=1" in str(warning.message) for warning in caught] == [True]


def test_the_package_and_the_numpy_engine_import_without_torch():
    done = python(["-c", "import sys, fusezoo, fusezoo.autograd; print('torch' in sys.modules)"])
    assert done.stdout == "False\n"


def test_instruction_sets_share_no_code():
    """The linker keeps one copy of a shared symbol, and might keep the one in AVX-512."""
    for unit in build.kernel_units():
        isa = unit.output.parent.name
        listing = build.run(
            ["nm", "--demangle", "--defined-only", "--extern-only", str(unit.output)]
        )
        symbols = [line for line in listing.splitlines() if "__gxx_personality" not in line]
        assert symbols
        assert [line for line in symbols if f"fusezoo::{isa}::" not in line] == []
