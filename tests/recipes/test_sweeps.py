import math
import os
from typing import ClassVar

import pytest
from hydra.experimental.callback import Callback

from tests.recipes.running import DOCUMENTS, TINY, Run, command, failure, train

BRIEF = ("--multirun", "trainer.max_steps=1")


def folders(sweep):
    return sorted(path.parent for path in sweep.glob("*/summary.json"))


def test_sweep_is_one_tree_with_plain_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(*TINY, "--multirun", "layers=stock,fused", "seed=3")
    (sweep,) = (tmp_path / "runs").iterdir()
    assert os.listdir(tmp_path) == ["runs"]
    assert sorted(os.listdir(sweep)) == ["layers-fused", "layers-stock", "multirun.yaml"]
    assert Run(sweep / "layers-stock").config["layers"] == "stock"


def test_sweep_goes_on_past_a_diverged_run(tmp_path, capsys):
    line = failure(capsys, train, tmp_path, "-m", "optim.lr=1e30,0.1", code=1)
    assert "optim.lr-1e+30" in line
    assert Run(tmp_path / "optim.lr-0.1").summary["status"] == "completed"


def test_values_that_spell_alike_or_are_long_get_a_folder_each(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    paths = ["corpus/a.txt", "corpus-a.txt", f"corpus/{'é' * 120}.txt"]
    (tmp_path / "corpus").mkdir()
    for path, document in zip(paths, DOCUMENTS, strict=False):
        (tmp_path / path).write_text(document, encoding="utf-8")
    sweep = ("sweep", *BRIEF, f"data.path={','.join(paths)}", "resume=auto")
    train(*sweep)
    runs = {Run(f).config["data"]["path"]: f for f in folders(tmp_path / "sweep")}
    assert sorted(runs) == sorted(paths)

    # As 0.1.0 left it, with the first of the two under the name that they share.
    runs["corpus/a.txt"].rename("sweep/data.path-corpus-a.txt")
    before = folders(tmp_path / "sweep")
    capsys.readouterr()
    train(*sweep)
    assert capsys.readouterr().out.count("already complete") == 3
    assert folders(tmp_path / "sweep") == before


def test_the_sweepers_own_params_name_the_folders(tmp_path, capsys):
    (tmp_path / "search").mkdir()
    search = "# @package _global_\nhydra: {sweeper: {params: {seed: '0,1'}}}"
    (tmp_path / "search/seeds.yaml").write_text(search)
    sweep = (tmp_path, *BRIEF, "+search=seeds", "resume=auto", f"--config-dir={tmp_path}")
    train(*sweep)
    assert [folder.name for folder in folders(tmp_path)] == ["seed-0", "seed-1"]
    for number, folder in enumerate(folders(tmp_path)):  # 0.1.0 numbered them.
        folder.rename(tmp_path / str(number))
    train(*sweep)
    assert capsys.readouterr().out.count("already complete") == 2


def test_changing_directory_nests_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(DOCUMENTS[0], encoding="utf-8")
    train("sweep", *BRIEF, "seed=range(1)", "data.path=text.txt", "hydra.job.chdir=true")
    assert list(tmp_path.rglob("summary.json")) == [tmp_path / "sweep/seed-0/summary.json"]


class Results(Callback):
    seen: ClassVar[list[float]] = []

    def on_job_end(self, config, job_return, **_):
        self.seen.append(job_return.return_value)


def test_a_sweeper_gets_the_validation_loss(tmp_path, capsys):
    spy = f"+hydra.callbacks.results._target_={__name__}.Results"
    failure(capsys, train, tmp_path, *BRIEF, spy, "layers=fused,none")
    assert Results.seen == [Run(tmp_path / "layers-fused").summary["val_loss"], math.inf]


def test_a_failure_under_the_joblib_launcher_fails_the_sweep(tmp_path, capfd):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals.loky import get_reusable_executor

    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    try:
        with pytest.raises(SystemExit, match="2"):
            train(tmp_path, *BRIEF, *launcher, "layers=none,fused")
    finally:
        get_reusable_executor(reuse=True).shutdown()
    printed = capfd.readouterr().err
    assert printed.count("layers must be one of") == 1
    assert "Traceback" not in printed
    assert Run(tmp_path / "layers-fused").summary["status"] == "completed"
