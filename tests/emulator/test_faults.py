"""The emulator catches each kind of planted fault, and passes the same kernel without it."""

import pytest
import torch

from tests.emulator.coverage import unreached

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("planted")]


def run(name, knob, count=128):
    return torch.ops.fusezoo_planted.fault(name, torch.arange(float(count)), knob)


FAULTS = {
    "read_past_end": "out of bounds: 4-byte read at offset 512 of a buffer of 512",
    "read_before_start": "out of bounds: 4-byte read at offset -4",
    "write_past_end": "out of bounds: 4-byte write at offset 512",
    "pack_past_end": "out of bounds",
    "write_to_input": "read-only input",
    "host_pointer": "far from any buffer",
    "misaligned_load": "misaligned access.*multiple of 16",
    "misaligned_store": "misaligned access.*multiple of 16",
    "misaligned_own_struct": "misaligned access.*multiple of 16",
    "shared_past_end": "out of bounds.*offset 512 of 512 bytes of shared",
    "dynamic_shared_past_end": "out of bounds.*offset 512 of 512 bytes of shared",
    "stale_shared": "has not written",
    "no_barrier_before_read": "race on shared memory",
    "no_barrier_before_reuse": "race on shared memory",
    "no_syncwarp": "race on shared memory",
    "two_writers": "race on shared memory",
    "exit_before_barrier": "divergent barrier.*has exited",
    "two_barriers": "divergent barrier.*waits at another",
    "mask_without_caller": "leaves out the calling lane",
    "mask_without_source": "reads lane .* takes no part",
    "shuffle_from_exited_lane": "reads lane .* takes no part",
    "mask_with_absent_lanes": "not every lane of 0xffffffff",
    "masks_that_differ": "not every lane of",
    "default_stream": "stream other than the current",
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught_in_every_order(name, order):
    for _ in range(2):  # the second round shows that a fault leaves the emulator sound
        order()
        assert torch.equal(run(name, 0), torch.arange(128.0))
        order()
        with pytest.raises(RuntimeError, match=FAULTS[name]):
            run(name, 1)


def test_a_fault_names_its_kernel_and_line(planted):
    with pytest.raises(RuntimeError):
        run("read_past_end", 1)
    fault = planted.take_fault()
    assert "thread (127,0,0)" in fault
    assert "read_past_end" in fault
    assert "faults.cu:" in fault
    assert not planted.take_fault()


def test_an_unwritten_element_is_nan():
    assert not run("unwritten_output", 0).isnan().any()
    assert run("unwritten_output", 1).isnan().nonzero().tolist() == [[77]]


@pytest.mark.parametrize("name", ["lane_chain", "warp_chain", "block_chain"])
def test_a_race_on_global_memory_shows_in_some_order(name, planted):
    planted.seed(0)
    results = [run(name, 0, count=32) for _ in range(3)]
    assert [torch.equal(result, torch.arange(32.0)) for result in results] == [True, False, False]


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("grid_y", 65535),
        ("grid_z", 65535),
        ("block_x", 1024),
        ("block_y", 32),
        ("block_z", 64),
        ("launch_bounds", 64),
        ("dynamic_shared", 48 * 1024),
        ("all_shared", 47 * 1024),
        ("arguments", 4096),
    ],
)
def test_a_launch_past_a_limit_is_refused(name, most):
    run(name, most)
    with pytest.raises(RuntimeError, match="limit"):
        run(name, most + 1)


@pytest.mark.parametrize("blocks", [2**31, 2**32 + 1, -1])
def test_a_grid_does_not_wrap_round(blocks):
    with pytest.raises(RuntimeError, match="limit of a grid"):
        run("grid_x", blocks)


def test_an_empty_grid_launches_nothing():
    assert run("grid_x", 0).isnan().all()


def test_coverage_finds_what_never_ran(planted):
    run("launch_bounds", 64)
    widest, bounds = planted.widest_blocks(), planted.thread_bounds()
    gaps = unreached(widest, bounds)
    assert "never_launched never ran" in gaps
    assert not any("bounded" in gap for gap in gaps)

    narrow = {kernel: min(threads, 32) for kernel, threads in widest.items()}
    assert any(
        gap.startswith("bounded allows blocks of up to 64") for gap in unreached(narrow, bounds)
    )
