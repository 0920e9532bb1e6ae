"""Other people's CSV files, and input that cannot be used."""

import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger

from benchmarks.compare_logs import WRITERS
from fusezoo.compare.readers import csv_file
from fusezoo.compare.readers.log import LARGEST_FILE
from tests.compare.folders import compare, findings, losses, points, write_run, write_table


def log_with_lightning(folder, curve, column="train_loss", every=1, **hyperparameters):
    logger = CSVLogger(folder, name="")
    logger.log_hyperparams(hyperparameters)
    for step in range(every - 1, len(curve), every):
        logger.log_metrics({"lr-SGD": 0.1}, step)
        logger.log_metrics({column: curve[step], "epoch": 0}, step)
        if step % 10 == 9:
            logger.log_metrics({"val_loss": curve[step] + 0.1, "epoch": 0}, step)
    logger.finalize("success")
    return logger.log_dir


def read(tmp_path, content):
    path = tmp_path / "metrics.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return points(csv_file.read_csv(path)[0].curves["loss"])


@pytest.mark.parametrize("column", ["train_loss", "train/loss", "train_loss_step", "Loss"])
def test_reads_lightnings_sparse_rows(tmp_path, column):
    log_with_lightning(tmp_path / "logs", losses(), column, betas=(0.9, 0.99), fused=False)
    log_with_lightning(tmp_path / "logs", losses(), column, betas=(0.9, 0.99), fused=True)
    status, report = compare(tmp_path / "out", tmp_path / "logs")
    assert status == 0
    assert report["config_differences"] == {"fused": ["false", "true"]}
    assert report["runs"][0]["last_loss"] == losses()[-1]
    assert report["runs"][0]["val_loss"] == losses()[-1] + 0.1
    assert "presumed" in findings(report)
    assert "gradients were not recorded" in findings(report)


@pytest.mark.parametrize(
    ("curve", "every", "verdict"),
    [
        (losses(), 3, "agree"),
        (losses()[:10] + losses(1)[10:], 1, "disagree"),
        (losses()[:10], 1, "disagree"),
        (losses(1), 1, "undecidable"),
    ],
)
def test_verdicts_without_evidence(tmp_path, curve, every, verdict):
    a = log_with_lightning(tmp_path / "a", losses())
    b = log_with_lightning(tmp_path / "b", curve, every=every)
    assert compare(tmp_path / "out", a, b)[1]["verdict"] == verdict


def test_lightnings_versions_serve_as_seeds(tmp_path):
    for seed in range(3):
        log_with_lightning(tmp_path / "stock", losses(seed))
    fused = log_with_lightning(tmp_path / "fused", losses(9))
    status, report = compare(tmp_path / "out", tmp_path / "stock", fused)
    assert status == 0
    assert "inside the band over 3 seeds" in findings(report)


def test_a_version_that_served_as_no_seed_is_judged(tmp_path):
    for seed in (0, 0, 1):
        log_with_lightning(tmp_path / "logs", losses(seed))
    _, report = compare(tmp_path / "out", tmp_path / "logs")
    assert [c["verdict"] for c in report["comparisons"]] == ["agree", "undecidable"]


def test_another_metric_in_loose_files(tmp_path):
    (tmp_path / "a.csv").write_text("step,loss,accuracy\n0,1,0.5\n1,1,0.6\n")
    (tmp_path / "b.csv").write_text("accuracy,step,loss\n0.5,0,1\n0.9,1,1\n")
    files = tmp_path / "a.csv", tmp_path / "b.csv"
    assert compare(tmp_path / "out", *files)[0] == 0
    assert compare(tmp_path / "out", *files, "--metric", "accuracy")[0] == 1


@given(
    values=st.lists(st.floats(allow_nan=False), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    decimal_mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "sep=;", "Läufe; März, 2026", "loss,step,by run", '5" disk']),
    quote_all=st.booleans(),
)
def test_survives_a_spreadsheet(
    tmp_path, values, delimiter, decimal_mark, encoding, newline, title, quote_all
):
    rows = [["Step ", "loss", ""]]
    for step, value in enumerate(values):
        rows += [[str(step), repr(value).upper().replace(".", decimal_mark), ""], ["", "", ""], []]
    lines = [
        delimiter.join(f'"{c}"' if quote_all or delimiter in c else c for c in row) for row in rows
    ]
    content = newline.join([title, "", *lines]).encode(encoding)
    assert read(tmp_path, content) == dict(enumerate(values))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("step;loss\n999;2,345\n1.000;1.234,5\n", {999: 2.345, 1000: 1234.5}),
        ('step,loss\n999,2.345\n"1,000","1,234.5"\n', {999: 2.345, 1000: 1234.5}),
        ("step;loss\n1\u00a0000;\u22122,5\n", {1000: -2.5}),
        ("step,loss\n1.0,3\n2.0,2\n", {1: 3, 2: 2}),
        ("step,loss\n1,3\n2,9\nstep,loss\n2,2\n", {1: 3, 2: 2}),
        ("step,loss,lr\n1,3.25,0.1\n2,2.", {1: 3.25}),
        ("step,loss,note\n1,3,looks fine\n", {1: 3}),
        ('step,loss\n1,"2,345"\n2,"2,125"\n', {1: 2.345, 2: 2.125}),
        (
            "step\tloss\n500\t2.345\n1,000\t2.25\n1,500\t2.125\n",
            {500: 2.345, 1000: 2.25, 1500: 2.125},
        ),
        ("step\tloss\n1,000\t2.345\n1,500\t2.125\n", {1000: 2.345, 1500: 2.125}),
        ("step,loss\n1.000,2.345\n2.000,2.125\n", {1: 2.345, 2: 2.125}),
        ('"","step","loss"\n"1",1,3\n"2",1,NA\n"3",2,2\n', {1: 3, 2: 2}),
        ("step;loss;lr\n1;2.345;0,001\n", {1: 2345}),
        ("step,loss\n-,nats\n1,3\n", {1: 3}),
        ("_step,train/global_step,loss\n0,10,3\n1,20,2\n", {10: 3, 20: 2}),
        ("step,loss\n1,inf\n1,3\n", {1: math.inf}),
    ],
)
def test_odd_numbers_and_rows(tmp_path, content, expected):
    assert read(tmp_path, content) == expected


def test_a_guessed_decimal_comma_is_named(tmp_path):
    (tmp_path / "a.csv").write_text(
        'step,loss,Wall Time\n1,"2,345",1700000000\n2,"2,125",1700000003\n'
    )
    _, report = compare(tmp_path / "out", tmp_path / "a.csv", tmp_path / "a.csv")
    assert "2,345 are ambiguous" in report["warnings"][0]
    assert points(csv_file.read_csv(tmp_path / "a.csv")[0].wall_time) == {1: 0, 2: 3}


def test_blocks_lose_no_row_and_keep_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_file, "_CELLS_IN_A_BLOCK", 10)
    text = "title\nstep,loss\n" + "".join(f"{step},{step / 8}\n\n" for step in range(50))
    assert read(tmp_path, text + "50") == {step: step / 8 for step in range(50)}
    with pytest.raises(Exception, match="line 103: loss is 'x'"):
        read(tmp_path, text + "50,x\n")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "trainer_state.json", "a.tfevents.1"])
def test_a_huge_file_is_refused_before_anything_is_read(tmp_path, capsys, name):
    (tmp_path / "damaged.csv").write_text("nothing")
    with (tmp_path / name).open("wb") as file:
        file.truncate(LARGEST_FILE + 2**20)
    for path in (tmp_path / name, tmp_path):
        assert compare(tmp_path / "out", tmp_path / "damaged.csv", path)[0] == 2
        assert "513 MiB, and the limit is 512 MiB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.csv", b"", "is empty"),
        ("metrics.csv", bytes(range(256)), "metrics.csv"),
        ("metrics.csv", b"epoch,loss\n1,2\n", "'step' column"),
        ("metrics.csv", b"step,train_loss\n", "no loss column with values"),
        ("metrics.csv", b"step,accuracy\n1,2\n", "--metric one of: step, accuracy"),
        ("metrics.csv", b"step,loss\n1,2\n2,#VALUE!\n", "line 3: loss is '#VALUE!'"),
        ("metrics.csv", b"step;loss\n1;2.345.678\n2;0,5\n", "line 2: loss is '2.345.678'"),
        ("metrics.csv", b"Wall time,Step,Value\n5,1,2\n6,2,#NUM!\n", "line 3: Value is '#NUM!'"),
        ("metrics.csv", b"Wall time,Step,Value\n5,1,2\n6,2,2\nTotal,3,4\n", "line 4: Wall time is"),
        ("metrics.csv", b"step,loss\n1,2,5\n", "line 2: 3 cells, for 2 columns"),
        ("metrics.csv", b"step,loss\n1.5,2\n", "not a step number"),
        ("metrics.csv", b"step,loss\n" + b"1,2\n" * 300 + b"1,2,3,4,5\n", "line 302"),
        ("metrics.csv", None, "never took a step"),
        ("summary.json", b"{", "summary.json is damaged"),
        ("summary.json", b"7", "summary.json is damaged"),
        ("summary.json", b'{"format_version": 2}', "newer fusezoo"),
        ("config.yaml", b"a: [", "not valid YAML"),
        ("evidence.jsonl", b"[]\n", "evidence.jsonl is damaged"),
        ("evidence.jsonl", b'{"format_version": 2}\n', "newer fusezoo"),
    ],
)
def test_unusable_files(tmp_path, capsys, file, content, message):
    good, bad = write_run(tmp_path / "good"), write_run(tmp_path / "bad")
    (bad / file).unlink()
    if content is not None:
        (bad / file).write_bytes(content)
    assert compare(tmp_path / "out", good, bad)[0] == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("out", "runs", "message"),
    [
        ("out", ["run", "missing"], "does not exist"),
        ("out", ["run", "empty"], "has no metrics.csv"),
        ("out", ["run"], "two or more"),
        ("run/metrics.csv", ["run", "run"], "cannot write to"),
    ],
)
def test_unusable_arguments(tmp_path, capsys, out, runs, message):
    write_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    assert compare(tmp_path / out, *(tmp_path / run for run in runs))[0] == 2
    assert message in capsys.readouterr().err


def test_the_benchmark_writes_logs_that_agree(tmp_path):
    for suffix, write in WRITERS.items():
        write(path := tmp_path / f"run.{suffix}", enumerate(losses(), 1))
        assert compare(tmp_path / "out", path, write_table(tmp_path / "b", loss=losses()))[0] == 0


def test_the_program_runs_without_torch(tmp_path):
    runs = write_run(tmp_path / "a"), write_run(tmp_path / "b", seed=1)
    program = [sys.executable, "-X", "importtime", "-m", "fusezoo.compare"]
    done = subprocess.run([*program, *runs, "--out", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Verdict: undecidable")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "matplotlib" in imported
    assert not imported & {"torch", "lightning", "hydra", "transformers"}
