"""What nvcc makes of the kernels, for four generations of GPU. Set FUSEZOO_CHECK_NVCC=1."""

import functools
import os
import re

import pytest

from csrc import build as native
from csrc import build_cuda
from tests.cuda.compiled import ARCHITECTURES, read_kernels, unit_for

pytestmark = pytest.mark.skipif(
    os.environ.get("FUSEZOO_CHECK_NVCC") != "1", reason="takes minutes: set FUSEZOO_CHECK_NVCC=1"
)

# Every other kernel streams a tensor, and must do so 16 bytes at a time.
NOT_STREAMING = re.compile(
    r"^det_"  # a thread takes one row of a small matrix
    r"|^(convert_parameter|finish_column_sums|root_kernel|count_steps|draw_mask_words)"  # tiny
)
READ_ONLY = re.compile(r"^(square_sum_kernel|summarize_rows)")


@functools.cache
def units():
    """Compiled all at once, which keeps every core busy."""
    sources = build_cuda.kernel_sources()
    found = {arch: [unit_for(source, arch) for source in sources] for arch in ARCHITECTURES}
    native.compile_all([unit for group in found.values() for unit in group])
    return found


@pytest.fixture(scope="module", params=ARCHITECTURES, ids="sm_{}".format)
def kernels(request):
    return [kernel for unit in units()[request.param] for kernel in read_kernels(unit)]


def test_every_op_has_kernels(kernels):
    ops = {source.parent.name for source in native.CSRC.glob("*/op.cpp")}
    # On a GPU, attention is torch's.
    assert {kernel.op for kernel in kernels} == ops - {"attention"}


def test_16_and_32_bit_kernels_do_not_spill(kernels):
    spills = {each.name: each.spilled_bytes for each in kernels if "double" not in each.name}
    assert spills
    assert {name: size for name, size in spills.items() if size} == {}


def test_streaming_kernels_move_16_bytes_at_a_time(kernels):
    streaming = [kernel for kernel in kernels if not NOT_STREAMING.search(kernel.name)]
    assert {kernel.op for kernel in streaming} == {kernel.op for kernel in kernels} - {"det"}
    assert [each.name for each in streaming if not each.wide_loads] == []
    writers = [kernel for kernel in streaming if not READ_ONLY.search(kernel.name)]
    assert [each.name for each in writers if not each.wide_stores] == []


def register_budget(name):
    """64 registers let 1024 threads share a multiprocessor: half of what an A100 or H100 holds."""
    if name.startswith("differentiate_rows"):
        return 128  # it keeps up to three sums for each of its columns
    return 80 if re.match(r"normalize_rows<SummedRows<.*>, \w+, true,", name) else 64


def test_streaming_kernels_keep_to_their_registers(kernels):
    streaming = [k for k in kernels if "double" not in k.name and not NOT_STREAMING.search(k.name)]
    assert len(streaming) > 50
    assert {k.name: k.registers for k in streaming if k.registers > register_budget(k.name)} == {}


def test_16_bit_gelu_keeps_to_its_arithmetic(kernels):
    """An H100 has time for about 40 instructions while it reads and writes one element."""
    gelus = [each for each in kernels if re.search(r"Gelu\w+<(Half|BFloat16)", each.name)]
    assert len(gelus) == 8
    for each in gelus:
        arithmetic = re.findall(
            r"\b(?:add|sub|mul|fma|min|max|setp|selp|ex2|rcp)\S*\.f32", each.ptx
        )
        assert len(arithmetic) <= 25 * each.ptx.count("ex2.approx"), each.name


def test_norm_backward_asks_for_its_next_rows(kernels):
    backward = [each for each in kernels if each.name.startswith("differentiate_rows")]
    assert backward
    assert [each.name for each in backward if "prefetch.global.L2" not in each.ptx] == []


def test_no_kernel_has_a_float_atomic(kernels):
    atomic = re.compile(r"\b(atom|red)\.\S*\b(f16|bf16|f32|f64)")
    assert [kernel.name for kernel in kernels if atomic.search(kernel.ptx)] == []


def test_launchers_neither_wait_nor_allocate():
    objects = [str(unit.output) for unit in units()[ARCHITECTURES[0]]]
    called = set(re.findall(r" U (cuda\w+)", native.run(["nm", "--undefined-only", *objects])))
    assert "cudaLaunchKernelExC" in called
    assert not [name for name in called if re.search("Synchronize|Malloc|Free|Memcpy", name)]


def test_the_library_links_with_nothing_missing(tmp_path):
    library = build_cuda.link(
        [unit.output for unit in units()[90]], build_cuda.gencode_flags("9.0"), tmp_path
    )
    missing = native.run(["nm", "--dynamic", "--undefined-only", "--demangle", str(library)])
    assert "aoti_torch_get_current_cuda_stream" in missing
    assert not re.findall(r" U (?:fusezoo|_*cuda|at::|c10::).*", missing)
    exported = native.run(["nm", "--dynamic", "--defined-only", str(library)])
    assert set(re.findall(r"fusezoo_cuda_(\w+)", exported)) == {"code", "toolkit", "driver"}
    assert b"\0sm_90\0" in library.read_bytes()
