import itertools
import math
import random
import re

import pytest

from fusezoo.compare.judge.seed_band import seed_band
from tests.compare.folders import (
    GRADIENTS,
    STEPS,
    compare,
    findings,
    losses,
    write_run,
    write_table,
)

FUSED = {"layers": "fused"}


def shifted(by, from_step=1, seed=0):
    return [loss + by * (step >= from_step) for step, loss in enumerate(losses(seed), 1)]


@pytest.fixture
def against_stock(tmp_path):
    def run(curve=None, *options, baseline=(), **settings):
        stock = write_run(tmp_path / "stock", **dict(baseline))
        fused = write_run(tmp_path / "fused", curve, config=FUSED, **settings)
        return compare(tmp_path / "out", stock, fused, *options)

    return run


@pytest.fixture
def seeds(tmp_path):
    for seed in range(3):
        write_run(tmp_path / "sweep" / f"stock{seed}", seed=seed)
    return tmp_path / "sweep"


def test_rounding_noise_agrees(against_stock):
    status, report = against_stock(shifted(9e-5))
    assert (status, report["verdict"]) == (0, "agree")
    assert report["comparisons"][0]["max_difference"] == pytest.approx(9e-5)
    assert report["config_differences"] == {"layers": ["stock", "fused"]}
    assert "every gradient matches at steps 1, 4" in findings(report)


@pytest.mark.parametrize("step", [1, 7, STEPS])
def test_names_the_first_diverging_step(against_stock, step):
    status, report = against_stock(shifted(-1.1e-4, step))
    assert (status, report["comparisons"][0]["first_diverging_step"]) == (1, step)


def test_a_fault_in_eval_mode_alone_is_caught(against_stock):
    status, report = against_stock(val_loss=losses()[-1] + 0.01)
    assert status == 1
    assert f"val_loss first diverges at step {STEPS}" in findings(report)


@pytest.mark.parametrize(
    ("baseline", "precision", "shift", "status"),
    [
        ("64-true", "64-true", 1e-6, 1),
        ("64-true", "32-true", 1e-6, 0),
        ("32-true", "bf16-mixed", 5e-3, 0),
        ("bf16-true", "bf16-true", 0.1, 1),
    ],
)
def test_noise_follows_the_coarser_precision(against_stock, baseline, precision, shift, status):
    result = against_stock(shifted(shift), baseline={"precision": baseline}, precision=precision)
    assert result[0] == status


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize(("error", "status"), [(1e-6, 0), (1e-3, 1)])
def test_noise_follows_the_size_of_the_loss(against_stock, scale, error, status):
    curve = [loss * scale for loss in losses()]
    off = [loss * (1 + error) for loss in curve]
    assert against_stock(off, baseline={"curve": curve})[0] == status


@pytest.mark.parametrize(
    ("precision", "steps", "size", "options", "diverges_at"),
    [
        ("bf16-mixed", 8, 0.1, [], None),
        ("bf16-mixed", 30, 0.1, [], 20),
        ("bf16-mixed", 1, 1.0, [], 20),
        ("bf16-mixed", 1, 0.1, ["--tolerance", 0.05], 20),
        ("32-true", 1, 2e-4, [], 20),
    ],
)
def test_only_16_bit_runs_may_have_a_brief_burst(
    against_stock, precision, steps, size, options, diverges_at
):
    curve = losses(steps=100)
    burst = [loss + size * (20 <= step < 20 + steps) for step, loss in enumerate(curve, 1)]
    status, report = against_stock(burst, *options, baseline={"curve": curve}, precision=precision)
    assert report["comparisons"][0]["first_diverging_step"] == diverges_at
    assert status == (diverges_at is not None)
    assert ("bursts" in findings(report)) == (diverges_at is None)


@pytest.mark.parametrize(
    ("difference", "diverges_at"),
    [
        (lambda step: (-1) ** step * min(1e-2, 1e-7 * 1.015**step), None),
        (lambda step: min(1e-2, 1e-7 * 1.015**step), 464),
        (lambda step: (-1) ** step * (1e-3 if step >= 700 else 1e-6), 700),
        (lambda step: (-1) ** step * 1e-7 * 1.015**step, 882),
        (lambda step: (-1) ** step * min(1e-2, 1e-7 * 1.03**step), 234),
    ],
    ids=["chaos", "one-sided", "jump", "unbounded", "too early"],
)
def test_a_long_run_may_drift_only_as_chaos_does(against_stock, difference, diverges_at):
    curve = losses(steps=1000)
    drifting = [loss + difference(step) for step, loss in enumerate(curve, 1)]
    status, report = against_stock(drifting, baseline={"curve": curve})
    assert report["comparisons"][0]["first_diverging_step"] == diverges_at
    assert status == (diverges_at is not None)


def test_tolerance_can_be_set(against_stock):
    assert against_stock(shifted(0.01), "--tolerance", 0.02)[0] == 0


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize(
    "wrong",
    [[0.2] + [0.07] * 8, [0.0] * 9, [0.1] + [-0.035] * 8, None],
    ids=["doubled", "zeroed", "negated", "nan"],
)
def test_names_the_wrong_gradient_under_an_identical_loss(against_stock, wrong, step):
    status, report = against_stock(gradients={step: GRADIENTS | {"norm.weight": wrong}})
    (entry,) = report["comparisons"]
    assert (status, entry["gradient_step"]) == (1, step)
    assert [found["parameter"] for found in entry["gradient_differences"]] == ["norm.weight"]


def test_a_gradient_that_is_zero_but_for_rounding_may_differ(against_stock):
    a, b = ({1: GRADIENTS | {"norm.weight": [1e-9] + [x] * 8}} for x in (3e-10, -3e-10))
    assert against_stock(baseline={"gradients": a}, gradients=b)[0] == 0


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("seed", [0, 1])
def test_nan_disagrees_even_with_nan(against_stock, value, seed):
    curve = losses()
    curve[4] = value
    status, report = against_stock(curve, baseline={"curve": curve}, seed=seed)
    assert (status, report["verdict"]) == (1, "disagree")
    assert "at step 5" in findings(report)


@pytest.mark.parametrize(
    ("steps", "baseline_steps", "summary"),
    [
        (STEPS - 1, STEPS, {}),
        (STEPS, STEPS - 1, {}),
        (STEPS, STEPS, {"max_steps": 300}),
        (STEPS, STEPS, {"status": "running"}),
    ],
)
def test_a_truncated_run_disagrees(against_stock, steps, baseline_steps, summary):
    baseline = {"curve": losses(steps=baseline_steps)}
    status, report = against_stock(losses(steps=steps), baseline=baseline, summary=summary)
    assert (status, report["verdict"]) == (1, "disagree")
    assert "is truncated" in findings(report)


def test_a_lost_row_disagrees(tmp_path):
    a, b = write_run(tmp_path / "a"), write_run(tmp_path / "b")
    lines = (b / "metrics.csv").read_text().splitlines(keepends=True)
    (b / "metrics.csv").write_text("".join(lines[:5] + lines[6:]))
    status, report = compare(tmp_path / "out", a, b)
    assert status == 1
    assert "no train_loss for step 5" in findings(report)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"seed": 1}, "the initial weights differ; the batches differ from step 1"),
        ({"masks": "0123"}, "the masks differ from step 1"),
    ],
)
def test_two_unpaired_runs_are_undecidable(against_stock, settings, reason):
    status, report = against_stock(**settings)
    assert (status, report["verdict"]) == (1, "undecidable")
    assert f"not paired: {reason}" in findings(report)
    (entry,) = report["comparisons"]
    assert ("dropout" if "masks" in settings else "seed") in entry["likely_cause"]
    assert "fusezoo-train --multirun" in entry["next_command"]


@pytest.mark.parametrize(("shift", "verdict"), [(0, "agree"), (1, "disagree"), (-1, "disagree")])
@pytest.mark.parametrize("order", [list, reversed])
def test_an_unpaired_run_is_held_to_the_band_over_seeds(tmp_path, seeds, shift, verdict, order):
    run = write_run(tmp_path / "fused", shifted(shift, seed=9), seed=9, config=FUSED)
    _, report = compare(tmp_path / "out", *order([seeds, run]))
    assert report["verdict"] == verdict
    assert len(report["comparisons"][0]["seed_band"]["seed_values"]) == 3


def test_copies_of_one_seed_make_no_band(tmp_path):
    copies = [write_run(tmp_path / f"stock{number}") for number in range(3)]
    run = write_run(tmp_path / "fused", seed=9, config=FUSED)
    assert compare(tmp_path / "out", *copies, run)[1]["verdict"] == "undecidable"


@pytest.mark.parametrize("count", [3, 5, 10])
def test_the_band_holds_99_seeds_in_100(count):
    noise, outside = random.Random(0), 0
    for _ in range(2000):
        values = [noise.gauss(2, 0.1) for _ in range(count + 1)]
        outside += not seed_band("loss", values, "run", rounding=0).holds
    assert 8 <= outside <= 35


def test_a_sweep_pairs_each_run_with_the_stock_run_of_its_seed(tmp_path, seeds):
    for seed in range(3):
        write_run(seeds / f"fused{seed}", shifted(0.001 * seed, 3, seed), seed=seed, config=FUSED)
    status, report = compare(tmp_path / "out", seeds)
    assert status == 1
    assert [(c["baseline"], c["run"], c["verdict"]) for c in report["comparisons"]] == [
        ("stock0", "fused0", "agree"),
        ("stock1", "fused1", "disagree"),
        ("stock2", "fused2", "disagree"),
    ]


def test_a_broken_seed_is_not_overlooked(tmp_path, seeds):
    write_run(seeds / "stock3", [math.nan] * STEPS, seed=3)
    status, report = compare(tmp_path / "out", seeds, write_run(tmp_path / "fused", config=FUSED))
    assert (status, report["comparisons"][0]["verdict"]) == (1, "agree")
    assert "stock3: train_loss is NaN at step 1" in report["faults"][0]


@pytest.mark.parametrize(("energy", "status"), [(11.112, 0), (11.2, 1)])
def test_monte_carlo_runs_are_judged_by_their_energy(against_stock, energy, status):
    baseline = {"summary": {"energy": 11.11, "energy_error": 0.001}}
    summary = {"energy": energy, "energy_error": 0.001}
    assert against_stock(shifted(0.05, 9), baseline=baseline, summary=summary)[0] == status


def test_says_when_fused_layers_ran_no_kernel(against_stock):
    _, report = against_stock(summary={"backend": "reference", "kernel_calls": {}})
    assert report["warnings"] == ["fused asked for fused layers, but no compiled kernel ran"]


def spoiled(value, step=7, curve=None):
    curve = list(curve or losses())
    curve[step - 1] = value
    return curve


@pytest.fixture
def tables(tmp_path):
    def run(a, b, *options):
        files = write_table(tmp_path / "a.csv", **a), write_table(tmp_path / "b.csv", **b)
        return compare(tmp_path / "out", *files, *options)[1]

    return run


@pytest.mark.parametrize("wrong", ["d_loss", "g_loss", "val_loss"])
@pytest.mark.parametrize("value", [math.nan, 9.0, None])
def test_every_loss_is_judged_in_any_order(tables, wrong, value):
    good = {"d_loss": losses(), "g_loss": losses(1), "val_loss": losses(2)}
    bad = good | {wrong: spoiled(value, curve=good[wrong])}
    reports = [tables(good, dict(order)) for order in itertools.permutations(bad.items())]
    assert all(report == reports[0] for report in reports)
    assert reports[0]["verdict"] == "disagree"
    assert re.search(f"{wrong} .* at step 7", findings(reports[0]))


@pytest.mark.parametrize("options", [[], ["--metric", "loss"]])
def test_a_nan_counts_in_a_loss_that_is_not_compared(tables, options):
    report = tables({"loss": losses()}, {"loss": losses(), "kl_loss": spoiled(math.nan)}, *options)
    assert report["verdict"] == "disagree"


def test_an_empty_first_cell_counts_too(tables):
    assert tables({"loss": losses()}, {"loss": spoiled(None, step=1)})["verdict"] == "disagree"


@pytest.mark.parametrize("name", ["g_loss", "eval_loss"])
def test_a_loss_that_is_empty_throughout_does_not_agree(tables, name):
    good = {"d_loss": losses(), name: losses(1)}
    report = tables(good, good | {name: [None] * STEPS})
    assert report["verdict"] == "undecidable"
    assert f"{name} of b.csv is empty throughout" in findings(report)


def test_columns_about_a_loss_are_no_losses(tables):
    about = {"loss_scale": losses(1), "best_val_loss": spoiled(math.inf), "loss_fn": ["ce"] * STEPS}
    assert (
        tables({"loss": losses(), "loss_scale": losses()}, {"loss": losses(), **about})["verdict"]
        == "agree"
    )


def test_sound_losses_do_not_make_a_lasting_difference_a_burst(tables):
    good = {name: losses(steps=100) for name in ("a_loss", "b_loss", "c_loss", "d_loss")}
    off = [loss + 0.1 * (20 < step < 60) for step, loss in enumerate(losses(steps=100))]
    assert tables(good, good | {"c_loss": off}, "--precision", "bf16")["verdict"] == "disagree"


@pytest.mark.parametrize("nan", [math.nan, None], ids=["spelled", "empty"])
def test_the_trainers_history_is_judged_by_its_steps_and_not_its_mean(tables, nan):
    mean = {"train_loss": [None] * (STEPS - 1) + [2.5]}
    good = mean | {"loss": losses()}
    assert tables(good, mean | {"loss": spoiled(nan)})["verdict"] == "disagree"
    assert f"over {STEPS} steps" in findings(tables(good, good))


@pytest.mark.parametrize(
    ("a", "b", "cause"),
    [
        ({"loss": [None] * 19 + [2.5]}, None, "too seldom"),
        ({"loss": [None] * 19 + [2.5]}, {"loss": [None] * 19 + [9.5]}, "too seldom"),
        (
            {"loss": losses()},
            {"loss": [x if i % 10 == 9 else None for i, x in enumerate(losses())]},
            "too seldom",
        ),
        ({"loss": [2.5, None, None] * 6}, {"loss": [None, None, 2.5] * 6}, "different steps"),
        ({"a_loss": losses(), "b_loss": losses()}, {"c_loss": losses()}, "different names"),
        ({"loss": losses()[:10] + [0.0] * 10}, None, "NaN"),
        ({"loss": losses()[:10] + [None] * 10}, None, "NaN"),
        ({"loss": [0.0] * 10}, None, "NaN"),
        ({"loss": losses()}, {"loss": shifted(4.5e-3)}, "16-bit"),
        ({"loss": losses()}, {"loss": shifted(0.5)}, "seed"),
    ],
)
def test_undecidable_names_a_cause_and_a_command(tables, tmp_path, a, b, cause):
    report = tables(a, b or a)
    (entry,) = report["comparisons"]
    assert report["verdict"] == "undecidable"
    assert cause in entry["likely_cause"]
    assert f"fusezoo-compare {tmp_path / 'a.csv'} {tmp_path / 'b.csv'}" in entry["next_command"]
    assert entry["next_command"] in findings(report)


def test_precision_comes_from_the_run_or_else_the_flag(tables, against_stock):
    report = tables({"loss": losses()}, {"loss": shifted(4.5e-3)}, "--precision", "bf16-mixed")
    assert report["verdict"] == "agree"
    status, report = against_stock(shifted(4.5e-3), "--precision", "bf16")
    assert status == 1
    assert "--precision is not used" in report["warnings"][0]


def test_four_decimals_may_round_apart(tables):
    a, b = ([round(loss, 4) for loss in curve] for curve in (losses(), shifted(3e-5)))
    assert a != b
    assert tables({"loss": a}, {"loss": b})["verdict"] == "agree"


def test_the_first_of_the_seeds_is_judged_too(tmp_path):
    for seed in range(4):
        write_run(tmp_path / "sweep" / str(seed), shifted(2 * (seed == 0), seed=seed), seed=seed)
    assert compare(tmp_path / "out", tmp_path / "sweep")[1]["verdict"] == "disagree"


def test_every_loss_is_held_to_the_seeds(tmp_path, seeds):
    run = write_run(tmp_path / "fused", shifted(1, seed=9), seed=9, val_loss=2.05, config=FUSED)
    _, report = compare(tmp_path / "out", seeds, run)
    assert report["verdict"] == "disagree"
    assert "val_loss at step 20 is 2.05, inside" in findings(report)
