"""What the benchmark of whole steps computes. Nothing here depends on a time."""

import json

import pytest
import torch

from benchmarks.steps import profile, report
from benchmarks.steps.contender import Setup
from benchmarks.steps.contest import Figures, require_agreement, turns


def test_the_peak_is_what_is_held_at_once_and_not_what_was_there():
    weights = torch.ones(2**20)

    def step():
        for _ in range(3):
            held = [weights[:1024].clone(), weights[:512].clone()]
            del held

    assert profile.peak_bytes(step) == 4 * (1024 + 512)


def test_products_are_told_from_attention_and_the_rest():
    x = torch.ones(1, 1, 8, 8)
    shares = profile.time_shares(
        lambda: torch.nn.functional.scaled_dot_product_attention(x, x, x)[0, 0] @ x[0, 0].sin()
    )
    assert sum(shares.values()) == pytest.approx(1, abs=1e-2)
    assert profile.outside_products(shares) == 1 - shares["aten::mm"]
    assert 0 < profile.in_attention(shares) < profile.outside_products(shares)
    products = ["aten::addmm_", "aten::bmm", "aten::baddbmm", "mkldnn::_linear_pointwise"]
    assert profile.outside_products(dict.fromkeys([*products, "aten::sum"], 0.125)) == 0.5


@pytest.mark.parametrize("wrong", [1.001, torch.nan])
def test_a_contender_with_another_answer_is_not_timed(wrong):
    setups = [Setup("llama", name, 64, 1, True) for name in ("stock", "fusezoo")]
    require_agreement(setups, [[10.0, 1.0], [10.00001, 1.0]])
    with pytest.raises(AssertionError, match="llama: fusezoo gives"):
        require_agreement(setups, [[10.0, 1.0], [10.0, wrong]])


@pytest.mark.parametrize(
    ("costs", "counts"), [((1, 0.5), [8, 8]), ((4, 3), [5, 5]), ((45, 1), [1, 12]), ((45,), [1])]
)
def test_contenders_take_equal_turns_but_for_a_very_slow_one(costs, counts):
    samples = {cost: [] for cost in costs}
    for cost in turns(samples, 12):
        samples[cost].append(cost)
    assert [*map(len, samples.values())] == counts


def test_results_are_kept_for_the_same_setting_only(tmp_path):
    stock, ours = Figures([0.3, 0.4, 0.9], 2**28, {}), Figures([0.2] * 3, 2**26, {"aten::mm": 0.75})
    results, path = {"gpt2": {"stock": stock, "fusezoo": ours}}, tmp_path / "steps.json"
    report.save(path, "a CPU", results)
    entry = json.loads(path.read_text())["results"]["gpt2"]["fusezoo"]
    assert (entry["speed"], entry["memory"], entry["outside_products"]) == (2, 0.25, 0.25)
    assert report.load(path, "a CPU") == results
    assert report.load(path, "another CPU") == {}
    line = list(report.lines("gpt2", results["gpt2"], with_ops=False))[1]
    assert line.split() == ["gpt2", "fusezoo", "200", "±0%", "2.00x", "64", "0.25", "25%", "(0%)"]
    report.plot(tmp_path / "steps.png", "a CPU", results)
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
