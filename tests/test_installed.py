"""The package as users get it: from a wheel built from the sdist, and from a git URL."""

import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
FOLDERS = ("ops", "layers", "optim", "autograd", "compare", "recipes", "configs")

pytestmark = pytest.mark.skipif(
    not os.environ.get("FUSEZOO_CHECK_INSTALL"), reason="takes minutes: `make test-install`"
)


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # With a CPU build of torch, leaving the CUDA kernels out is up to the build.
    environment |= {"FUSEZOO_CUDA": "0" if torch.version.cuda else "", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", "--quiet", ROOT, folder)
    # With no other option, `build` makes the sdist and then the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", folder)
    (built,) = folder.glob("dist/*.whl")
    return built


def test_wheel_holds_the_tracked_files_and_the_library(wheel):
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", *FOLDERS, cwd=ROOT).split()
    expected = {
        *tracked,
        "__init__.py",
        "_atomic.py",
        "doctor.py",
        "py.typed",
        "ops/libfusezoo_cpu.so",
    }
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {f"fusezoo/{name}" for name in expected}
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("-any.whl")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_programs_run_outside_the_checkout(source, wheel, tmp_path):
    home = tmp_path / "venv"
    venv.create(home)
    # It borrows the dependencies. A folder named in a .pth file has its own .pth files ignored,
    # so the editable fusezoo does not come along.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python, target = home / "bin/python", wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    options = ["--no-deps", "--ignore-installed", "--no-cache-dir", "--verbose"]
    # With no compiler for the wheel. For the source, pip isolates the build as it does for a user.
    compiler = {"CXX": "false"} if source == "wheel" else {}
    said = run(python, "-m", "pip", "install", *options, target, cwd=tmp_path, **compiler)
    assert "Collecting torch" not in said
    assert not (packages / "fusezoo/ops/libfusezoo_cuda.so").exists()

    assert f"CPU library: loaded from {packages}" in run(home / "bin/fusezoo-doctor", cwd=tmp_path)
    for name, settings in {"stock": ["layers=stock", "optim=sgd"], "fused": []}.items():
        train = [home / "bin/fusezoo-train", "trainer.max_steps=5", f"run_dir={name}", *settings]
        run(*train, cwd=tmp_path)
    assert json.loads((tmp_path / "fused/summary.json").read_text())["backend"] != "reference"
    options = ["--prompt", "class ", "--length", "9"]
    assert run(home / "bin/fusezoo-sample", "fused", *options, cwd=tmp_path).startswith("class ")
    run(home / "bin/fusezoo-compare", "stock", "fused", "--out", "report", cwd=tmp_path)
    assert (tmp_path / "report/compare.html").stat().st_size > 0
