"""The parts of `make gpu-check` that need no GPU."""

import json
import os
import re
import signal
import subprocess
import sys
import types
from functools import partial
from importlib.machinery import ModuleSpec

import pytest
import torch

from benchmarks import gpu_check, layer_norm
from benchmarks.case import Case, op_contest
from benchmarks.gpu import speed
from benchmarks.gpu.report import store_outcome
from benchmarks.gpu.stages import Outcome, run_stage, with_test_results
from fusezoo import ops

CPU = torch.device("cpu")


def pytest_stage(tmp_path, files, *options):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    junit = tmp_path / "junit.xml"
    command = [sys.executable, "-m", "pytest", str(tmp_path), f"--junitxml={junit}", *options]
    command += [f"--rootdir={tmp_path}", "--continue-on-collection-errors"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return with_test_results(run_stage("tests", command, tmp_path / "log", 300, env), junit)


def test_what_needs_a_missing_package_is_named_and_the_rest_runs(tmp_path):
    files = {
        "test_trainer.py": "import absent_trainer",
        "test_mixed.py": (
            "from hypothesis import given, settings\n"
            "from hypothesis import strategies as st\n"
            "@settings(max_examples=3)\n"
            "@given(st.integers().map(str))\n"
            "def test_property(text): assert False\n"
            "def test_plain(): pass\n"
        ),
    }
    outcome = pytest_stage(tmp_path, files, "-p", "benchmarks.gpu.without_hypothesis")
    assert outcome.status == "passed"
    assert outcome.notes == [
        "1 passed, 0 failed",
        "skipped 1 test file(s) that need absent_trainer",
        "skipped 1 test(s): needs hypothesis",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "def test_a(): pass\ndef test_b(): assert False",
        "def test_a(): pass\ndef test_b(): import fusezoo.absent",
        "import pytest\ndef test_a(): pytest.skip()",
        "import os\ndef test_a(): os._exit(0)",
        # As compute-sanitizer does when it has found an error in passing tests.
        "import atexit, os\natexit.register(os._exit, 9)\ndef test_a(): pass",
    ],
    ids=["failure", "own module missing", "nothing ran", "no results", "exit status"],
)
def test_no_failure_passes(tmp_path, text):
    assert pytest_stage(tmp_path, {"test_it.py": text}).status == "failed"


def test_a_stage_that_overruns_is_stopped(tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen

    def watched(*args, **options):
        started.append(popen(*args, **options))
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", watched)
    assert run_stage("slow", ["sleep", "600"], tmp_path / "log", 0.01).status == "out of time"
    assert started[0].returncode == -signal.SIGKILL


def test_without_a_gpu_it_says_so(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu_check.build_cuda, "find_nvcc", lambda: tmp_path)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(["--out", str(tmp_path / "report")])
    assert "sees no GPU" in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


def test_no_gpu_test_hides_from_the_check():
    """It selects the `gpu` mark, which a "cuda" parameter gives too, and nothing else does."""
    own_skip = re.compile(r"not torch\.cuda\.is_available")
    files = (gpu_check.ROOT / "tests").rglob("test_*.py")
    assert [path.name for path in files if own_skip.search(path.read_text("utf-8"))] == []


def tiny_case(ours=layer_norm.OP.ours):
    operands = layer_norm.OP.operands(4, 8, torch.float32, CPU)
    build = partial(op_contest, ours, {"eager": layer_norm.OP.stock}, *operands, 640)
    return Case("layer_norm float32", "4 x 8", 1.0, build)


def test_installed_peers_compete_and_broken_ones_are_noted(monkeypatch):
    functional = types.SimpleNamespace(
        liger_layer_norm=lambda x, w, b, eps: torch.layer_norm(x, w.shape, w, b, eps)
    )
    for name in ("liger_kernel", "liger_kernel.transformers", "apex"):
        module = types.ModuleType(name)
        module.__spec__, module.functional = ModuleSpec(name, None), functional
        monkeypatch.setitem(sys.modules, name, module)
    record = speed.record_of(tiny_case(), CPU, in_time=True, without=())
    assert set(record["costs"]) == {"fusezoo", "eager", "liger"}
    assert [note.partition(":")[0] for note in record["notes"]] == ["apex did not run"]


def test_a_case_that_runs_no_kernel_gets_no_figure():
    record = speed.record_of(tiny_case(layer_norm.OP.stock), CPU, in_time=True, without=())
    assert "no kernel ran" in record["error"]
    assert "costs" not in record


def test_groups_take_turns():
    cases = [Case(group, label, 1.0, None) for group, label in ("a1", "a2", "a3", "b1")]
    assert [case.group + case.label for case in speed.in_turns(cases)] == ["a1", "b1", "a2", "a3"]


def test_an_op_without_a_row_is_named(monkeypatch):
    groups = [*ops.__all__, "MergedMomentum float32, clipping", "MergedAdamW", "whole step"]
    records = [{"group": group, "costs": {}} for group in groups]
    assert speed.without_a_row(records) == []
    monkeypatch.setattr(ops, "__all__", [*ops.__all__, "softmax"])
    skipped = {"group": "softmax float32", "skipped": "they need hydra"}
    assert speed.without_a_row([*records, skipped]) == ["softmax"]


def test_every_op_has_a_case():
    records = [{"group": case.group, "costs": {}} for case in speed.all_cases(CPU)]
    assert speed.without_a_row(records) == []


def test_the_report_gives_shares_of_the_copy_and_weak_cases(tmp_path):
    def measured(label, ours, eager, group="op"):
        costs = {
            "fusezoo": {"kernel": ours, "call": 5e-5, "wall": ours, "peak": 2**30},
            "eager": {"kernel": eager, "call": 4e-5, "wall": eager, "peak": 2**31},
        }
        return {"group": group, "label": label, "notes": [], "costs": costs, "bytes": 10**9}

    records = [
        {"copy_bandwidth": 1e12},
        measured("good", 1 / 900, 1 / 450),
        measured("poor", 1 / 500, 1 / 1000),
        measured("GPT", 0.04, 0.05, "whole step"),
        {"group": "op", "label": "late", "notes": [], "skipped": "out of time"},
    ]
    store_outcome(tmp_path, ["one GPU"], Outcome("build", "passed"))
    text = "".join(json.dumps(record) + "\n" for record in records)
    (tmp_path / "speed.jsonl").write_text(text + '{"group": "cut sh')
    store_outcome(tmp_path, ["one GPU"], Outcome("speed", "out of time"))
    report = (tmp_path / "report.md").read_text("utf-8")
    assert "| build | passed | 0 |\n| speed | out of time |" in report
    assert "| op | good | 1111 | 50 | 90% | eager 2.00 / 0.80 |  |" in report
    assert "| 50% | eager 0.50 / 0.80 | bandwidth, eager |" in report
    assert "| GPT | 50.0 | 40.0 | 1.25x | 2.00 | 1.00 |" in report
    assert "1 of 2 cases are weak" in report
    assert "1 case(s) not measured: out of time" in report

    store_outcome(tmp_path, ["another GPU"], Outcome("tests", "passed"))
    report = (tmp_path / "report.md").read_text("utf-8")
    assert "build" not in report
    assert "Nothing was measured" in report


@pytest.mark.skipif(not os.environ.get("FUSEZOO_CHECK_REHEARSAL"), reason="`make test-gpu-check`")
def test_a_bare_machine_brings_back_a_figure_for_every_op(tmp_path):
    absent, out = tmp_path / "absent", tmp_path / "out"
    absent.mkdir()
    for name in ("hydra", "omegaconf", "lightning", "transformers", "matplotlib", "yaml"):
        error = f"raise ModuleNotFoundError(\"No module named '{name}'\", name='{name}')"
        (absent / f"{name}.py").write_text(error)
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--no-compile"]
    command += ["tests", "sanitize", "speed", "--only=test_steps", f"--out={out}", "--minutes=40"]
    environment = {**os.environ, "PYTHONPATH": str(absent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    files = {"report.md", "stages.json", "speed.jsonl", "speed.log", "tests.log"}
    assert {path.name for path in out.iterdir()} == files
    report = (out / "report.md").read_text("utf-8")
    assert "no GPU ran" in report
    assert "test file(s) that need lightning" in report
    assert "not measured: they need transformers" in report
    _, *records = map(json.loads, (out / "speed.jsonl").read_text().splitlines())
    assert speed.without_a_row(records) == []
