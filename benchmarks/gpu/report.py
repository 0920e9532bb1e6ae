"""Keeps the check's results in its folder, and writes them up as one Markdown page.

It imports nothing of fusezoo, which may not be built yet.
"""

import importlib.util
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.stages import Outcome
from csrc import build, build_cuda

SPEED_FILE, STAGES_FILE = "speed.jsonl", "stages.json"
WHOLE_STEP = "whole step"  # the group of cases that has a table of its own

_GOOD_SHARE = 0.85
_UNCACHED_BYTES = 350e6  # seven times the L2 cache of an H100
_LEGEND = f"""\
A large copy moves {{:.0f}} GB/s. A case is a forward and a backward pass, or an optimizer step.
"Kernels" is the GPU's time, and "Call" the host's: a loop of calls takes the longer of the two.
"Of copy" counts the bytes that any implementation must move, where they overflow the cache.
A peer's figures are its times over ours, kernels / call: above 1, fusezoo is faster.
A case is weak if it is under {_GOOD_SHARE:.0%} of the copy, or if a peer's kernels are faster.
"""


def describe_machine(rehearsal: bool) -> list[str]:
    if rehearsal:
        lines = [
            "**Rehearsal: no GPU ran.** The tests were emulated and every figure is the CPU's."
        ]
    else:
        major, minor = torch.cuda.get_device_capability()
        name, count = torch.cuda.get_device_name(), torch.cuda.device_count()
        lines = [f"{name} (sm_{major}{minor}), one of {count} visible"]
    nvcc = build_cuda.find_nvcc()
    release = build.run([str(nvcc), "--version"]).strip().splitlines()[-1] if nvcc else "not found"
    lines.append(f"torch {torch.__version__}; nvcc: {release}")
    absent = [name for name in ("liger_kernel", "apex") if not importlib.util.find_spec(name)]
    return [*lines, f"Not installed, and so not compared: {', '.join(absent)}"] if absent else lines


def _write_whole(path: Path, text: str) -> None:
    partial = path.with_name(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def store_outcome(folder: Path, machine: Sequence[str], outcome: Outcome) -> None:
    """Replaces the stage's earlier outcome. Those of other stages stay, if they are from here."""
    path = folder / STAGES_FILE
    stored = json.loads(path.read_text("utf-8")) if path.exists() else {}
    if stored.get("machine") != list(machine):
        stored = {"machine": machine, "stages": {}}
        (folder / SPEED_FILE).unlink(missing_ok=True)
    stored["stages"][outcome.stage] = asdict(outcome)
    _write_whole(path, json.dumps(stored, indent=1))
    write_report(folder)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(cell.replace("|", "/") for cell in row) + " |"
    yield ""


def _op_row(record: dict[str, Any], bandwidth: float) -> list[str]:
    peers = dict(record["costs"])
    ours = peers.pop("fusezoo")
    share = record["bytes"] / ours["kernel"] / bandwidth
    uncached = record["bytes"] >= _UNCACHED_BYTES
    weak = ["bandwidth"] if uncached and share < _GOOD_SHARE else []
    weak += [name for name, cost in peers.items() if cost["kernel"] < ours["kernel"]]
    ratios = ", ".join(
        f"{name} {cost['kernel'] / ours['kernel']:.2f} / {cost['call'] / ours['call']:.2f}"
        for name, cost in peers.items()
    )
    times = [f"{ours[part] * 1e6:.0f}" for part in ("kernel", "call")]
    of_copy = f"{share:.0%}" if uncached else ""
    return [record["group"], record["label"], *times, of_copy, ratios, ", ".join(weak)]


def _step_row(record: dict[str, Any]) -> list[str]:
    stock, ours = record["costs"]["eager"], record["costs"]["fusezoo"]
    times = [f"{cost['wall'] * 1e3:.1f}" for cost in (stock, ours)]
    peaks = [f"{cost['peak'] / 2**30:.2f}" for cost in (stock, ours)]
    return [record["label"], *times, f"{stock['wall'] / ours['wall']:.2f}x", *peaks]


def _speed(path: Path) -> Iterator[str]:
    # A process that was stopped may have left half a line.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    if not lines:
        yield "Nothing was measured."
        return
    first, *records = map(json.loads, lines)
    records.sort(key=lambda record: record["group"])
    measured = [record for record in records if "costs" in record]
    rows = [_op_row(r, first["copy_bandwidth"]) for r in measured if r["group"] != WHOLE_STEP]
    yield _LEGEND.format(first["copy_bandwidth"] / 1e9)
    yield f"**{sum(bool(row[-1]) for row in rows)} of {len(rows)} cases are weak.**\n"
    yield from _table(["Op", "Input", "Kernels, µs", "Call, µs", "Of copy", "Peers", "Weak"], rows)
    yield "Whole steps under bfloat16 autocast, stock with torch's fused AdamW, and"
    yield "`swap(loss=True)` with MergedAdamW. The peak is what a step allocates"
    yield "beyond weights and optimizer state.\n"
    yield from _table(
        ["Model", "Stock, ms", "Swapped, ms", "Gain", "Stock's peak, GiB", "Swapped, GiB"],
        (_step_row(record) for record in measured if record["group"] == WHOLE_STEP),
    )
    for cause, count in Counter(each["skipped"] for each in records if "skipped" in each).items():
        yield f"- {count} case(s) not measured: {cause}"
    for each in records:
        for note in [*each["notes"], *([f"FAILED: {each['error']}"] if "error" in each else [])]:
            yield f"- {each['group']}, {each['label']}: {note}"


def write_report(folder: Path) -> Path:
    stored = json.loads((folder / STAGES_FILE).read_text("utf-8"))
    outcomes = [Outcome(**fields) for fields in stored["stages"].values()]
    stages = ([each.stage, each.status, f"{each.seconds:.0f}"] for each in outcomes)
    lines = [
        "# fusezoo GPU check\n",
        *(f"- {line}" for line in stored["machine"]),
        "\n## Stages\n",
        *_table(["Stage", "Outcome", "Seconds"], stages),
        *(f"- {each.stage}: {note}" for each in outcomes for note in each.notes),
        "\n## Speed\n",
        *_speed(folder / SPEED_FILE),
    ]
    _write_whole(folder / "report.md", "\n".join(lines) + "\n")
    return folder / "report.md"
