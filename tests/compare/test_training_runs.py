"""fusezoo-compare on what fusezoo-train writes."""

import functools

import pytest

from tests.compare.folders import compare, findings
from tests.compare.planted import PARAMETER
from tests.recipes.running import train


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def run(optim, *overrides):
        optim = "optim=sgd" if optim == "optim=momentum" else optim
        return train(tmp_path_factory.mktemp("stock"), "layers=stock", optim, *overrides).path

    return run


SETTINGS = [
    ("optim=momentum",),
    ("optim=adamw",),
    ("optim=momentum", "trainer.precision=bf16-mixed"),
    ("optim=adamw", "trainer.precision=bf16-true"),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=" ".join)
def test_fused_agrees_with_stock(tmp_path, stock, settings):
    fused = train(tmp_path / "fused", *settings).path
    status, report = compare(tmp_path / "out", stock(*settings), fused)
    assert status == 0, findings(report)
    assert "every gradient matches at steps 1, 4" in findings(report)
    assert report["config_differences"]["layers"] == ["stock", "fused"]
    assert [bool(run["kernel_calls"]) for run in report["runs"]] == [False, True]


@pytest.mark.parametrize(
    ("settings", "fault", "ratio"),
    [*((settings, "Doubled", 2) for settings in SETTINGS), (SETTINGS[-1], "Zeroed", 0)],
)
def test_a_planted_layer_norm_gradient_is_named(tmp_path, stock, settings, fault, ratio):
    planted = train(tmp_path / "planted", *settings, f"recipe=tests.compare.planted.{fault}").path
    status, report = compare(tmp_path / "out", stock(*settings), planted)
    (found,) = report["comparisons"][0]["gradient_differences"]
    assert (status, found["parameter"]) == (1, PARAMETER)
    assert found["norm"] / found["baseline_norm"] == pytest.approx(ratio, rel=0.05)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_run_split_over_ranks_pairs_with_one_process(tmp_path, stock, strategy):
    split = train(tmp_path / "split", f"trainer={strategy}", "trainer.accumulate_grad_batches=2")
    status, report = compare(tmp_path / "out", stock("optim=momentum"), split.path)
    assert (status, split.summary["processes"]) == (0, 2), findings(report)
    assert "every gradient matches at steps 1, 4" in findings(report)


def test_dropout_unpairs_fused_from_stock_but_not_from_itself(tmp_path, stock):
    settings = "optim=momentum", "model.dropout=0.1"
    fused, again = (train(tmp_path / name, *settings).path for name in ("fused", "again"))
    assert compare(tmp_path / "out", fused, again)[0] == 0
    _, report = compare(tmp_path / "out", stock(*settings), fused)
    assert report["verdict"] == "undecidable"
    assert "not paired: the masks differ from step 1" in findings(report)
