"""Writes run folders by hand, and runs fusezoo-compare on them in this process."""

import json
import math
import random
from unittest import mock

import yaml

from fusezoo.compare.cli import main
from fusezoo.compare.readers.runs import load_runs

STEPS = 20
GRADIENTS = {"norm.weight": [0.1] + [0.035] * 8, "head.weight": [1.0] + [0.35] * 8}


def losses(seed=0, steps=STEPS):
    noise = random.Random(seed)
    return [2 + 2 * math.exp(-step / 5) + noise.gauss(0, 0.02) for step in range(steps)]


def write_run(
    folder,
    curve=None,
    *,
    seed=0,
    precision="32-true",
    masks=None,
    gradients=None,
    val_loss=None,
    config=(),
    summary=(),
):
    """A run in version 1 of the format. `gradients` maps steps to summaries."""
    curve = losses(seed) if curve is None else curve
    val_loss = curve[-1] if val_loss is None else val_loss
    gradients = {1: GRADIENTS, 4: GRADIENTS} | (gradients or {})
    folder.mkdir(parents=True)
    rows = ["step,train_loss,val_loss,wall_time"]
    weights = {name: [1.0] + [0.3 * math.cos(seed)] * 8 for name in GRADIENTS}
    records = [{"step": 0, "format_version": 1, "precision": precision, "weights": weights}]
    for step, loss in enumerate(curve, 1):
        rows.append(f"{step},{loss},{val_loss if step == len(curve) else ''},{step / 10}")
        records.append({"step": step, "batch": f"{seed}-{step}", "masks": masks})
        if step in gradients:
            records[-1]["gradients"] = gradients[step]
    summary = {
        "format_version": 1,
        "status": "completed",
        "max_steps": len(curve),
        "throughput": 1234.0,
        "peak_memory_bytes": 300 * 2**20,
        "backend": "avx2",
        "kernel_calls": {"norm_forward": 40},
        **dict(summary),
    }
    config = {"layers": "stock", "seed": seed, "run_dir": str(folder), **dict(config)}
    (folder / "metrics.csv").write_text("\n".join(rows) + "\n")
    (folder / "evidence.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def write_table(path, **columns):
    """A CSV file with steps from 1. None is an empty cell."""
    rows = zip(range(1, 10**9), *columns.values(), strict=False)
    lines = [",".join("" if cell is None else str(cell) for cell in row) for row in rows]
    path.write_text("\n".join([",".join(["step", *columns]), *lines, ""]))
    return path


def read(path, metric=None):
    """The first run at `path`."""
    return load_runs([path, path], metric)[0][0]


def points(curve):
    return dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def compare(out, *arguments):
    """The exit status and the JSON report. Drawing is slow, and test_reports.py covers it."""
    with mock.patch("fusezoo.compare.report.plot.as_png", return_value=b""):
        status = main([*map(str, arguments), "--out", str(out)])
    return status, None if status == 2 else json.loads((out / "compare.json").read_text())


def findings(report):
    return "\n".join(line for entry in report["comparisons"] for line in entry["findings"])
