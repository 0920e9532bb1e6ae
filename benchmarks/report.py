"""Results as text and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure import Result, Summary
from benchmarks.scaling import Scaling


def result_line(result: Result) -> str:
    times = "  ".join(
        f"{name} {timing.median * 1e3:.3f} ±{timing.spread / 2:.0%}"
        for name, timing in result.timings.items()
    )
    return f"{result.group:<34}{result.label:<21}{result.ratio():6.2f}x  ms: {times}"


def summary_table(summaries: Sequence[Summary]) -> str:
    lines = [f"{'against the faster peer':<34}{'mean':>7}{'worst':>8}{'target':>8}{'limit':>8}"]
    for row in summaries:
        limit = f"{row.limit:.2f}x" if row.limit else ""
        lines.append(
            f"{row.group:<34}{row.mean:6.2f}x{row.worst:7.2f}x{row.target:7.2f}x{limit:>8}"
            f"  {'met' if row.met else 'MISSED'}"
        )
    return "\n".join(lines)


def scaling_table(rows: Sequence[Scaling]) -> str:
    lines = [f"{'':<18}{'time at 10x':>12}{'memory at 10x':>15}{'2 threads over 1':>18}"]
    for row in rows:
        memory = f"{row.memory_growth:.1f}x" if row.memory_growth else "none"
        lines.append(f"{row.op:<18}{row.time_growth:11.1f}x{memory:>15}{row.thread_gain:17.2f}x")
    return "\n".join(lines)


def plot(results: Sequence[Result], summaries: Sequence[Summary], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 1.6 + 0.32 * len(summaries)), layout="constrained")
    axes = figure.subplots()
    groups = [summary.group for summary in summaries]
    axes.barh(groups, [s.mean - 1 for s in summaries], left=1, color="#9ecae1", label="mean")
    ratios = [result.ratio() for result in results]
    axes.plot(ratios, [result.group for result in results], ".", color="#08519c", label="each case")
    axes.plot([s.target for s in summaries], groups, "|", color="#d94801", ms=14, label="target")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [tick for tick in (0.7, 1, 1.5, 2, 3, 5, 10, 20, 50) if tick < 1.2 * max(*ratios, 1)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.3)
    axes.invert_yaxis()
    axes.set_xlabel("speed against the faster peer")
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
