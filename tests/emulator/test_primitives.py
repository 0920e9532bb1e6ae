"""The shared device code in csrc/cuda, and the stand-ins for the intrinsics that it uses."""

import pytest
import torch

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("planted")]


def run(name, values, knob):
    return torch.ops.fusezoo_planted.primitive(name, values, knob)


@pytest.mark.parametrize("threads", [2**power for power in range(11)])
def test_every_thread_gets_its_groups_reduction(threads, order):
    whole = torch.randint(-100, 100, (2048 // threads, threads)).float()  # so sums are exact
    order()
    assert torch.equal(run("mean", whole, threads), whole.mean(1, keepdim=True).expand_as(whole))

    means = run("mean", torch.randn_like(whole), threads)
    assert torch.equal(means, means[:, :1].expand_as(means))

    whole[1, threads // 3] = torch.nan
    order()
    expected = whole.amax(1, keepdim=True).expand_as(whole)
    torch.testing.assert_close(run("max", whole, threads), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("which", "expected"),
    [
        (0, lambda rank: rank // 8 * 8 + 3),
        (1, lambda rank: rank - 3 if rank % 8 >= 3 else rank),
        (2, lambda rank: rank + 3 if rank % 8 < 5 else rank),
        # A butterfly may read from an earlier segment, but not from a later one.
        (3, lambda rank: rank ^ 9 if rank & 8 else rank),
        (4, lambda rank: sum(1 << i for i in range(8) if (rank // 8 * 8 + i) % 3 == 0)),
        (5, lambda rank: 40),
    ],
    ids=["index", "up", "down", "xor", "ballot", "count"],
)
def test_collectives_follow_cuda(which, expected, order):
    order()
    result = run("collective", torch.arange(64.0), which)
    assert result.tolist() == [expected(rank) for rank in range(64)]


@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_conversions_round_once_to_nearest_even(name, wide):
    """Every finite value, every tie between two, and the numbers either side of each tie."""
    narrow = getattr(torch, name)
    count = torch.tensor(torch.inf, dtype=narrow).view(torch.int16).item()
    low = torch.arange(count, dtype=torch.int16).view(narrow).to(wide)
    high = torch.arange(1, count + 1, dtype=torch.int16).view(narrow).to(wide)
    gap = high - low
    gap[-1] = gap[-2]  # where the next value is infinity
    tie = low + gap / 2
    even = torch.where(torch.arange(count) % 2 == 0, low, high)
    values = torch.cat([low, tie.nextafter(low), tie, tie.nextafter(high)])
    expected = torch.cat([low, low, even, high])
    values, expected = torch.cat([values, -values]), torch.cat([expected, -expected])
    assert torch.equal(run(name, values, values.element_size()), expected)
    assert (
        run(name, torch.full((1024,), torch.nan, dtype=wide), values.element_size()).isnan().all()
    )
