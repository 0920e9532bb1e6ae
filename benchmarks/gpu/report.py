"""Writes the outcome of the check as one Markdown page."""

import importlib.util
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.stages import Outcome
from csrc import build, build_cuda

_BANDWIDTH_TARGET = 0.85
_LARGE_BYTES = 500e6  # ten times the L2 cache of an H100
_SMALLEST_JUDGED_BYTES = 4096 * 1024 * 2 * 4  # two bfloat16 matrices of that shape, in and out
_TORCH = ("eager", "compile", "foreach", "fused")
_LEGEND = f"""\
A large copy moves {{:.0f}} GB/s. Each time is a forward and a backward pass, or an optimizer step,
host included. GB/s counts only the bytes that any implementation must move. A peer's figure is
its time over ours: above 1, fusezoo is faster.

The targets, set for an H100: {_BANDWIDTH_TARGET:.0%} of the copy from {_LARGE_BYTES / 1e6:.0f} MB
moved, and no slower than torch from 4096 x 1024 up."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(cell.replace("|", "/") for cell in row) + " |"
    yield ""


def _machine(rehearsal: bool) -> Iterator[str]:
    if rehearsal:
        yield "**Rehearsal: no GPU ran.** The tests were emulated and every figure is the CPU's.\n"
    else:
        major, minor = torch.cuda.get_device_capability()
        yield f"- {torch.cuda.get_device_name()} (sm_{major}{minor}), "
        yield f"  one of {torch.cuda.device_count()} visible"
    nvcc = build_cuda.find_nvcc()
    release = build.run([str(nvcc), "--version"]).strip().splitlines()[-1] if nvcc else "not found"
    yield f"- torch {torch.__version__}; nvcc: {release}"
    absent = [name for name in ("liger_kernel", "apex") if not importlib.util.find_spec(name)]
    if absent:
        yield f"- Not installed, and so not compared: {', '.join(absent)}"
    yield ""


def _speed_row(record: dict[str, Any], bandwidth: float) -> tuple[list[str], list[str]]:
    """The cells of one measured case, and the targets that it misses."""
    seconds, moved = dict(record["seconds"]), record["bytes"]
    ours = seconds.pop("fusezoo")
    share = moved / ours / bandwidth
    misses = []
    if moved >= _LARGE_BYTES and share < _BANDWIDTH_TARGET:
        misses.append("bandwidth")
    if moved >= _SMALLEST_JUDGED_BYTES and any(seconds.get(name, ours) < ours for name in _TORCH):
        misses.append("slower than torch")
    rates = [f"{moved / ours / 1e9:.0f}", f"{share:.0%}"] if moved else ["", ""]
    others = ", ".join(f"{name} {time / ours:.2f}" for name, time in seconds.items())
    cells = [record["group"], record["label"], f"{ours * 1e6:.1f}", *rates, others]
    return [*cells, ", ".join(misses)], misses


def _speed(path: Path) -> Iterator[str]:
    # A process that was stopped may have left half a line.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    if not lines:
        yield "Nothing was measured."
        return
    first, *records = map(json.loads, lines)
    records.sort(key=lambda record: record["group"])
    rows = [_speed_row(each, first["copy_bandwidth"]) for each in records if "seconds" in each]
    yield _LEGEND.format(first["copy_bandwidth"] / 1e9)
    yield f"**{sum(bool(misses) for _, misses in rows)} of {len(rows)} cases miss one.**\n"
    header = ["Op", "Input", "µs", "GB/s", "Of copy", "Peers", "Missed"]
    yield from _table(header, (cells for cells, _ in rows))
    for cause, count in Counter(each["skipped"] for each in records if "skipped" in each).items():
        yield f"- {count} case(s) not measured: {cause}"
    for each in records:
        for note in [*each["notes"], *([f"FAILED: {each['error']}"] if "error" in each else [])]:
            yield f"- {each['group']}, {each['label']}: {note}"


def write_report(folder: Path, outcomes: Sequence[Outcome], rehearsal: bool) -> Path:
    stages = ([each.stage, each.status, f"{each.seconds:.0f}"] for each in outcomes)
    lines = [
        "# fusezoo GPU check\n",
        *_machine(rehearsal),
        "## Stages\n",
        *_table(["Stage", "Outcome", "Seconds"], stages),
        *(f"- {each.stage}: {note}" for each in outcomes for note in each.notes),
        "\n## Speed\n",
        *_speed(folder / "speed.jsonl"),
    ]
    report = folder / "report.md"
    report.write_text("\n".join(line.rstrip(" ") for line in lines) + "\n", encoding="utf-8")
    return report
