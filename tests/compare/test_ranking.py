"""`--rank`, and the hint to use it."""

import math

import pytest

from tests.compare.folders import compare, losses, write_run, write_table

FINAL = {0.0003: 2.9, 0.001: 2.4, 0.003: 2.1, 0.01: 2.2, 0.03: 3.5, 1e-05: 3.9}


@pytest.fixture
def sweep(tmp_path):
    for lr, final in FINAL.items():
        curve = [loss + lr * step for step, loss in enumerate(losses())]
        write_run(tmp_path / f"sweep/lr-{lr}", curve, val_loss=final, config={"optim": {"lr": lr}})
    return tmp_path / "sweep"


def test_orders_by_validation_loss_and_names_the_best(tmp_path, sweep, capsys):
    status, report = compare(tmp_path / "out", sweep, "--rank")
    assert (status, report["best"], report["ranked_by"]) == (0, "lr-0.003", "val_loss")
    expected = [(f"optim.lr={lr}", FINAL[lr]) for lr in sorted(FINAL, key=FINAL.get)]
    assert [(place["label"], place["loss"]) for place in report["ranking"]] == expected
    assert capsys.readouterr().out.endswith(
        "Best: optim.lr=0.003 (lr-0.003), with val_loss 2.1000\n"
    )


def test_without_it_a_sweep_is_in_order_of_value_and_gets_a_hint(tmp_path, sweep, capsys):
    status, report = compare(tmp_path / "out", sweep)
    assert status == 1
    assert [run["name"] for run in report["runs"]] == [f"lr-{lr}" for lr in sorted(FINAL)]
    assert (
        f"differ in optim.lr; if on purpose, run: fusezoo-compare {sweep} --rank"
        in capsys.readouterr().out
    )


def test_stock_against_fused_gets_no_hint(tmp_path):
    write_run(tmp_path / "sweep/a")
    write_run(tmp_path / "sweep/b", losses(1), config={"layers": "fused"})
    assert compare(tmp_path / "out", tmp_path / "sweep")[1]["hint"] is None


def test_what_is_logged_is_no_hyper_parameter(tmp_path):
    for number, lr in enumerate([0.1, 0.2]):
        config = {"learning_rate": lr, "report_to": str(number), "save_steps": number}
        folder = write_run(tmp_path / f"sweep/{lr}", losses(number), config=config)
        (folder / "evidence.jsonl").unlink()
    (entry,) = compare(tmp_path / "out", tmp_path / "sweep")[1]["comparisons"]
    assert entry["likely_cause"] == "they differ in learning_rate"
    assert entry["next_command"].endswith("sweep --rank")
    ranking = compare(tmp_path / "out", tmp_path / "sweep", "--rank")[1]["ranking"]
    assert {place["label"] for place in ranking} == {"learning_rate=0.1", "learning_rate=0.2"}


def test_a_failed_run_is_last_or_left_out_and_never_best(tmp_path, sweep):
    write_run(sweep / "lr-0.1", [4.0, math.nan], val_loss=0.1)
    (write_run(sweep / "lr-0.3") / "metrics.csv").unlink()
    status, report = compare(tmp_path / "out", sweep, "--rank")
    assert (status, report["best"]) == (0, "lr-0.003")
    assert report["ranking"][-1]["failure"] == "train_loss is NaN at step 2"
    assert "never took a step" in report["warnings"][-1]


def test_training_loss_counts_unless_all_are_validated(tmp_path):
    a = write_table(tmp_path / "a.csv", loss=[3, 2], val_loss=[None, 0.5])
    b = write_table(tmp_path / "b.csv", loss=[3, 1])
    _, report = compare(tmp_path / "out", a, b, "--rank")
    assert (report["best"], report["ranked_by"]) == ("b.csv", "loss")
    assert "b.csv has no val_loss" in report["warnings"][0]


def test_there_is_no_best_of_failures(tmp_path):
    files = [write_table(tmp_path / name, loss=[3, math.nan]) for name in ("a.csv", "b.csv")]
    assert compare(tmp_path / "out", *files, "--rank")[1]["best"] is None
