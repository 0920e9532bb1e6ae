"""A CUDA library that loads, but could not launch a kernel."""

import subprocess
import sys

import pytest

from fusezoo.ops._core.cuda_support import obstacle

WHEEL = "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"


@pytest.mark.parametrize(
    ("code", "toolkit", "driver", "capabilities", "cause"),
    [
        (WHEEL, 12080, 12020, [75, 86, 89, 90, 103, 121], None),
        (WHEEL, 12080, 13000, [130], None),
        (WHEEL, 12080, 11080, [80], "built with CUDA 12.8, but the driver has 11.8"),
        (WHEEL, 12080, 13000, [90, 70], "none for GPU 70 (sm_70)"),
        ("sm_90 compute_90", 13000, 12090, [90], "built with CUDA 13.0, but the driver has 12.9"),
        ("sm_86", 12080, 12080, [80], "has code for sm_86, and none"),
        ("sm_86", 12080, 12080, [90], "has code for sm_86, and none"),
        ("sm_80 compute_80", 12080, 12080, [90], None),
        ("sm_80 compute_80", 12080, 12040, [90], "cannot compile its PTX for GPU 90"),
        ("sm_90a compute_90a", 12080, 12080, [90], None),
        ("sm_100a compute_100a", 13000, 13000, [103], "none for GPU 103"),
        ("sm_100f compute_100f", 13000, 13000, [103], None),
        ("sm_100f compute_100f", 13000, 13000, [120], "none for GPU 120"),
    ],
)
def test_what_runs_where(code, toolkit, driver, capabilities, cause):
    found = obstacle(code.split(), toolkit, driver, {f"GPU {n}": n for n in capabilities})
    assert found is None if cause is None else cause in found


_WITH_AN_OLD_DRIVER = """
import torch
from fusezoo import doctor, ops
from fusezoo.layers import swap
from fusezoo.ops._core import native

assert not torch.cuda.is_initialized()
native.libraries["cuda"].fusezoo_cuda_driver = lambda: 11080
model = torch.nn.Sequential(torch.nn.LayerNorm(2, eps=0), torch.nn.GELU()).cuda()
print(swap(model))
x = torch.tensor([1.0, 3.0], device="cuda")
before = native.kernel_calls()
model(x).sum().backward()
for _ in range(2):
    assert ops.layer_norm(x, 2, eps=0).tolist() == [-1, 1]
assert native.kernel_calls() == before
doctor.main()
"""


@pytest.mark.gpu
def test_it_brings_one_warning_and_torchs_ops():
    command = [sys.executable, "-Walways", "-c", _WITH_AN_OLD_DRIVER]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert done.stderr.count("fusezoo has no CUDA kernels") == 1
    assert "the driver has 11.8" in done.stderr
    assert "CUDA library: unusable" in done.stdout
    assert "No kernels on cuda" in done.stdout
    assert "FAILED" not in done.stdout
    assert done.returncode == 1


@pytest.mark.gpu
def test_the_doctor_finds_every_kernel():
    done = subprocess.run([sys.executable, "-m", "fusezoo.doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {row.split()[2] for row in done.stdout.splitlines() if " cuda  " in row} == {"cuda"}
