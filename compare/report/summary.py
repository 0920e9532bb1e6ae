"""Words a study as tables and JSON, for the terminal and the page to share."""

import dataclasses
import math
from typing import Any

from fusezoo.compare.judge.comparison import Comparison
from fusezoo.compare.judge.study import Study
from fusezoo.compare.readers.runs import Run

Table = list[list[str]]
"""A header row, then the body."""

_FORMAT_VERSION = 1
_ABSENT = "-"
_VERDICTS = {
    "agree": "the runs agree",
    "disagree": "the runs disagree",
    "undecidable": "undecidable",
}


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey and a font lacks."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def headline(study: Study) -> str:
    return f"Verdict: {_VERDICTS[study.verdict]}"


def title_of(comparison: Comparison) -> str:
    return f"{comparison.run.name} against {comparison.baseline.name}: {comparison.verdict}"


def remarks(study: Study) -> list[str]:
    """What no comparison has already said."""
    said = {finding for comparison in study.comparisons for finding in comparison.findings}
    unsaid = [fault for fault in study.faults if fault not in said]
    return unsaid + [f"Warning: {warning}" for warning in study.warnings]


def runs_table(study: Study) -> Table:
    """Leaves out the columns that no run has."""
    rows = [_cells(run) for run in study.runs]
    columns = [column for column in rows[0] if any(row[column] != _ABSENT for row in rows)]
    return [columns, *([row[column] for column in columns] for row in rows)]


def config_table(study: Study) -> Table:
    rows = [
        [key, *(_ABSENT if value is None else value for value in values)]
        for key, values in study.config_differences.items()
    ]
    return [["setting", *(run.name for run in study.runs)], *rows]


def _val_loss(run: Run) -> float | None:
    return next(reversed(run.val_loss.values()), run.figure("val_loss"))


def _cells(run: Run) -> dict[str, str]:
    def show(value: float | None, pattern: str, unit: float = 1) -> str:
        return _ABSENT if value is None else pattern.format(value / unit)

    speed = show(run.figure("throughput"), "{:,.0f}")
    return {
        "run": run.name,
        "last step": str(run.last_step),
        "last loss": show(run.loss[run.last_step], "{:#.5g}"),
        "val_loss": show(_val_loss(run), "{:#.5g}"),
        "energy": show(run.figure("energy"), "{:#.6g}"),
        "time": show(next(reversed(run.wall_time.values()), None), "{:.1f} s"),
        "throughput": f"{speed} {run.summary.get('throughput_unit', '')}".strip(),
        "peak memory": show(run.figure("peak_memory_bytes"), "{:,.0f} MiB", 2**20),
        "backend": str(run.summary.get("backend", _ABSENT)),
        "kernel calls": f"{sum(run.kernel_calls.values()):,}" if run.summary else _ABSENT,
    }


def as_text(study: Study) -> str:
    blocks = [_aligned(runs_table(study))]
    if study.config_differences:
        blocks.append(_aligned(config_table(study)))
    for comparison in study.comparisons:
        blocks.append([title_of(comparison), *(f"  {line}" for line in comparison.findings)])
    blocks.append([*remarks(study), headline(study)])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _aligned(table: Table) -> list[str]:
    header, *body = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rows = [header, ["-" * width for width in widths], *body]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_json(study: Study) -> Any:
    return _finite(
        {
            "format_version": _FORMAT_VERSION,
            "verdict": study.verdict,
            "faults": study.faults,
            "warnings": study.warnings,
            "runs": list(map(_run_json, study.runs)),
            "config_differences": study.config_differences,
            "comparisons": list(map(_comparison_json, study.comparisons)),
        }
    )


def _run_json(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "path": str(run.path),
        "metric": run.metric,
        "last_step": run.last_step,
        "last_loss": run.loss[run.last_step],
        "val_loss": _val_loss(run),
        **{key: run.figure(key) for key in ("energy", "throughput", "peak_memory_bytes")},
        "backend": run.summary.get("backend"),
        "kernel_calls": run.kernel_calls,
    }


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "baseline": comparison.baseline.name,
        "run": comparison.run.name,
        "verdict": comparison.verdict,
        "paired": comparison.paired,
        "findings": comparison.findings,
        "max_difference": comparison.max_difference,
        "first_diverging_step": comparison.first_diverging_step,
        "gradient_step": comparison.gradient_step,
        "gradient_differences": list(map(dataclasses.asdict, comparison.gradients)),
        "seed_band": comparison.band and dataclasses.asdict(comparison.band),
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
