"""The advice to use huge pages must end with the tensor that it was given for."""

import platform
from pathlib import Path

import pytest

from tests.test_backends import python

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc"
    or platform.machine() != "x86_64"  # elsewhere torch may bring its own allocator
    or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc's allocator and transparent huge pages",
)

ADVISED_WHILE_ALIVE_AND_AFTER = """
import torch
from fusezoo.ops import layer_norm
def advised():
    return sum(line.startswith("VmFlags") and " hg" in line for line in open("/proc/self/smaps"))
x, before = torch.ones(2048, 1024), advised()
y = layer_norm(x, 1024)
alive = advised()
del y
print(alive - before, advised() - before)
"""


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"MALLOC_MMAP_THRESHOLD_": "1000000"}, "1 0"),
        ({"MALLOC_MMAP_THRESHOLD_": "1000000", "FUSEZOO_HUGE_PAGES": "0"}, "0 0"),
        ({"MALLOC_MMAP_MAX_": "0"}, "0 0"),
    ],
    ids=["mapped alone", "switched off", "on the heap"],
)
def test_only_a_mapping_of_its_own_is_advised(environment, expected):
    done = python(["-c", ADVISED_WHILE_ALIVE_AND_AFTER], **environment)
    assert done.stdout.strip() == expected, done.stderr
