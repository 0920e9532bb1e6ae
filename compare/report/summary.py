"""Words a study or a ranking as tables and JSON, for the terminal and the page to share."""

import dataclasses
import math
from typing import Any

from fusezoo.compare.judge.comparison import Comparison
from fusezoo.compare.judge.ranking import Ranking
from fusezoo.compare.judge.settings import config_differences
from fusezoo.compare.judge.study import Study
from fusezoo.compare.readers.runs import Run

Table = list[list[str]]
"""A header row, then the body."""

_FORMAT_VERSION = 1
_ABSENT = "-"
_MOST_SETTINGS = 30
_PRECISIONS = {"64": "float64", "32": "float32", "16": "float16", "bf16": "bfloat16"}
_VERDICTS = {
    "agree": "the runs agree",
    "disagree": "the runs disagree",
    "undecidable": "undecidable",
}


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey and a font lacks."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(loss: float | None) -> str:
    return _ABSENT if loss is None else f"{loss:#.5g}".removesuffix(".")


def headline(outcome: Study | Ranking) -> str:
    if isinstance(outcome, Study):
        return f"Verdict: {_VERDICTS[outcome.verdict]}"
    if not outcome.best:
        return "No best run: every one failed"
    best, *tied = outcome.best
    name = f" ({best.run.name})"
    name = "" if best.label == best.run.name or best.label.endswith(name) else name
    tie = f", tied with {len(tied)} more" if tied else ""
    return f"Best: {best.label}{name}, with {best.metric} {number(best.loss)}{tie}"


def title_of(comparison: Comparison) -> str:
    return f"{comparison.run.name} against {comparison.baseline.name}: {comparison.verdict}"


def remarks(outcome: Study | Ranking) -> list[str]:
    """What no comparison has already said."""
    warnings = [f"Warning: {warning}" for warning in outcome.warnings]
    if isinstance(outcome, Ranking):
        return warnings
    said = {finding for comparison in outcome.comparisons for finding in comparison.findings}
    unsaid = [fault for fault in outcome.faults if fault not in said]
    return unsaid + warnings + ([f"Hint: {outcome.hint}"] if outcome.hint else [])


def runs_table(runs: list[Run]) -> Table:
    return _table([_cells(run) for run in runs])


def ranking_table(ranking: Ranking) -> Table:
    rows = []
    for rank, place in enumerate(ranking.places, 1):
        cells = _cells(place.run)
        rows.append(
            {
                "rank": _ABSENT if place.failure else str(rank),
                "settings": _ABSENT if place.label == place.run.name else place.label,
                f"final {ranking.metric}": number(place.loss),
                **{key: cells[key] for key in ("run", "last step", "time")},
                "failure": place.failure or _ABSENT,
            }
        )
    return _table(rows)


def _table(rows: list[dict[str, str]]) -> Table:
    """Leaves out the columns that no row has."""
    columns = [column for column in rows[0] if any(row[column] != _ABSENT for row in rows)]
    return [columns, *([row[column] for column in columns] for row in rows)]


def config_table(runs: list[Run]) -> Table:
    """Logs of different kinds share few settings. The others come last, if at all."""
    differences = config_differences(runs)
    keys = sorted(differences, key=lambda key: len(set(differences[key]) - {None}) < 2)
    rows = [
        [key, *(_ABSENT if value is None else value for value in differences[key])]
        for key in keys[:_MOST_SETTINGS]
    ]
    if len(keys) > _MOST_SETTINGS:
        rows.append([f"and {len(keys) - _MOST_SETTINGS} more, in compare.json", *[""] * len(runs)])
    return [["setting", *(run.name for run in runs)], *rows]


def _val_loss(run: Run) -> float | None:
    return run.val_loss.last_value if run.val_loss else run.figure("val_loss")


def _cells(run: Run) -> dict[str, str]:
    def show(value: float | None, pattern: str, unit: float = 1) -> str:
        return _ABSENT if value is None else pattern.format(value / unit)

    speed = show(run.figure("throughput"), "{:,.0f}")
    return {
        "run": run.name,
        "last step": str(run.last_step),
        "last loss": number(run.loss.last_value),
        "val_loss": number(_val_loss(run)),
        "precision": _PRECISIONS.get(run.precision or "", _ABSENT),
        "energy": show(run.figure("energy"), "{:#.6g}"),
        "time": show(run.wall_time.last_value if run.wall_time else None, "{:.1f} s"),
        "throughput": f"{speed} {run.summary.get('throughput_unit', '')}".strip(),
        "peak memory": show(run.figure("peak_memory_bytes"), "{:,.0f} MiB", 2**20),
        "backend": str(run.summary.get("backend", _ABSENT)),
        "kernel calls": f"{sum(run.kernel_calls.values()):,}"
        if "kernel_calls" in run.summary
        else _ABSENT,
    }


def as_text(outcome: Study | Ranking) -> str:
    if isinstance(outcome, Ranking):
        blocks = [_aligned(ranking_table(outcome))]
    else:
        tables = runs_table(outcome.runs), config_table(outcome.runs)
        blocks = [_aligned(table) for table in tables if len(table) > 1]
        for comparison in outcome.comparisons:
            blocks.append([title_of(comparison), *(f"  {line}" for line in comparison.findings)])
    blocks.append([*remarks(outcome), headline(outcome)])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _aligned(table: Table) -> list[str]:
    header, *body = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    rows = [header, ["-" * width for width in widths], *body]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_json(outcome: Study | Ranking) -> Any:
    findings = _ranking_json(outcome) if isinstance(outcome, Ranking) else _study_json(outcome)
    return _finite(
        {
            "format_version": _FORMAT_VERSION,
            **findings,
            "warnings": outcome.warnings,
            "runs": list(map(_run_json, outcome.runs)),
            "config_differences": config_differences(outcome.runs),
        }
    )


def _study_json(study: Study) -> dict[str, Any]:
    return {
        "verdict": study.verdict,
        "faults": study.faults,
        "hint": study.hint,
        "comparisons": list(map(_comparison_json, study.comparisons)),
    }


def _ranking_json(ranking: Ranking) -> dict[str, Any]:
    return {
        "best": ranking.best[0].run.name if ranking.best else None,
        "ranked_by": ranking.metric,
        "ranking": [
            {"name": p.run.name, "label": p.label, "loss": p.loss, "failure": p.failure}
            for p in ranking.places
        ],
    }


def _run_json(run: Run) -> dict[str, Any]:
    return {
        "name": run.name,
        "path": str(run.path),
        "metric": run.metric,
        "precision": _PRECISIONS.get(run.precision or ""),
        "last_step": run.last_step,
        "last_loss": run.loss.last_value,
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
        "likely_cause": comparison.likely_cause,
        "next_command": comparison.next_command,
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
