"""Draws a study. No curve is smoothed."""

import io
import math
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fusezoo.compare.judge.comparison import Comparison
from fusezoo.compare.judge.seed_band import SeedBand
from fusezoo.compare.judge.study import Study
from fusezoo.compare.readers.runs import Run
from fusezoo.compare.report import summary

# Okabe and Ito's colours stay apart for colour-blind readers.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999"]
_VERDICT_COLOURS = {"agree": "#1a7f37", "disagree": "#c62828", "undecidable": "#9a6700"}
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A run may be called "$x$".
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 7),
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.1,
}
_ALLOWED: dict[str, Any] = {"color": _VERDICT_COLOURS["agree"], "alpha": 0.12, "linewidth": 0}
_LONGEST_NAME = 48
# Beyond this matplotlib's own arithmetic overflows.
_LARGEST_DRAWN = 1e100


def as_png(study: Study) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _draw(study).savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def _draw(study: Study) -> Figure:
    runs = study.runs
    timed = any(run.wall_time for run in runs)
    measured = any(run.figure("throughput") or run.figure("peak_memory_bytes") for run in runs)
    layout: Any = [
        ["steps", "time" if timed else "steps"],
        ["differences", "throughput" if measured else "differences"],
        ["differences", "memory" if measured else "differences"],
    ]
    heights = [2.6, 1.0, 1.0]
    bands = list({c.band.run: c.band for c in study.comparisons if c.band}.values())
    if bands:
        layout.append(["bands", "bands"])
        heights.append(0.25 + 0.2 * len(bands))
    figure = Figure(figsize=(12, 1.7 * sum(heights) + 0.1 * len(runs)), layout="constrained")
    panels = figure.subplot_mosaic(layout, height_ratios=heights, width_ratios=[3, 2])
    # Later runs are thinner, so that curves which coincide all stay visible.
    looks: dict[Run, dict[str, Any]] = {
        run: {"color": _COLOURS[i % len(_COLOURS)], "linewidth": 1.2 if i else 3.2}
        for i, run in enumerate(runs)
    }
    _draw_by_step(panels["steps"], runs, looks)
    _draw_differences(panels["differences"], study.comparisons, looks)
    if bands:
        _draw_bands(panels["bands"], bands, looks)
    if timed:
        _draw_by_time(panels["time"], runs, looks)
    if measured:
        unit = next(
            (r.summary["throughput_unit"] for r in runs if "throughput_unit" in r.summary), ""
        )
        title = f"Throughput ({_label(str(unit))})" if unit else "Throughput"
        _draw_bars(panels["throughput"], title, "throughput", 1, looks)
        _draw_bars(panels["memory"], "Peak memory (MiB)", "peak_memory_bytes", 2**20, looks)

    figure.suptitle(
        summary.headline(study), color=_VERDICT_COLOURS[study.verdict], size=15, weight="bold"
    )
    figure.legend(
        [Line2D([], [], color=looks[run]["color"], linewidth=3) for run in runs],
        [f"{number}  {_label(run.name)}" for number, run in enumerate(runs, 1)],
        loc="outside lower center",
        ncols=4 if max(len(run.name) for run in runs) < 25 else 2,
    )
    return figure


def _label(text: str) -> str:
    text = summary.printable(text)
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[-half:]}"


def _drawable(values: Iterable[float]) -> list[float]:
    return [value if abs(value) < _LARGEST_DRAWN else math.nan for value in values]


def _line(axes: Axes, x: Iterable[float], y: Iterable[float], look: dict[str, Any]) -> None:
    points = _drawable(y)
    axes.plot(_drawable(x), points, marker="." if len(points) == 1 else "", **look)


def _finish(axes: Axes, title: str, xlabel: str = "step") -> None:
    axes.set(title=title, xlabel=xlabel)
    axes.grid(alpha=0.25)
    if xlabel == "step":
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=9, loc="best", frameon=True, edgecolor="none")


def _draw_by_step(axes: Axes, runs: list[Run], looks: dict[Run, dict[str, Any]]) -> None:
    for run in runs:
        _line(axes, run.loss, run.loss.values(), looks[run])
    for run in runs:
        size = 10 if run is runs[0] else 6
        dots = _drawable(run.val_loss.values())
        axes.plot(list(run.val_loss), dots, "o", color=looks[run]["color"], ms=size, mec="white")
    if any(run.val_loss for run in runs):
        axes.plot([], [], "o", color="grey", label="validation")
    if (exact := runs[0].figure("exact_energy")) is not None:
        axes.axhline(exact, color="black", linestyle="--", linewidth=1, label="exact energy")
    _finish(axes, f"{_label(runs[0].metric)} by step")


def _draw_by_time(axes: Axes, runs: list[Run], looks: dict[Run, dict[str, Any]]) -> None:
    for run in runs:
        steps = [step for step in run.loss if step in run.wall_time]
        times, losses = ([curve[step] for step in steps] for curve in (run.wall_time, run.loss))
        _line(axes, times, losses, looks[run] | {"linewidth": 1.0})
    _finish(axes, f"{_label(runs[0].metric)} by wall time", "seconds")


def _draw_differences(
    axes: Axes, comparisons: list[Comparison], looks: dict[Run, dict[str, Any]]
) -> None:
    for comparison in comparisons:
        differences = comparison.differences
        _line(axes, differences, differences.values(), looks[comparison.run] | {"linewidth": 1.0})
    held = [c for c in comparisons if c.paired and c.tolerances]
    if held:
        allowed = max(held, key=lambda c: max(c.tolerances.values())).tolerances
        steps, limits = list(allowed), _drawable(allowed.values())
        lower = [-limit for limit in limits]
        axes.fill_between(steps, lower, limits, label="allowed", **_ALLOWED)
        # Without this a large difference hides the step at which it left the band.
        if limits[0] > 0 and any((c.max_difference or 0) > 20 * limits[0] for c in held):
            axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(limits[0])))
            axes.yaxis.set_major_formatter("{x:g}")
    partings = [c.first_diverging_step for c in held if c.first_diverging_step is not None]
    if partings:
        label = f"first diverges at step {min(partings)}"
        axes.axvline(min(partings), color=_VERDICT_COLOURS["disagree"], ls=":", label=label)
    # A wrong gradient may leave no mark on the curves, so it is said in words.
    for wrong in [c for c in comparisons if c.gradients][:3]:
        name, step = _label(wrong.gradients[0].parameter), wrong.gradient_step
        label = f"gradient of {name} differs at step {step}"
        axes.plot([], [], "X", color=looks[wrong.run]["color"], label=label)
    largest = max(_drawable(c.max_difference or 0 for c in comparisons))
    kind = "Paired difference" if all(c.paired for c in comparisons) else "Difference, not paired,"
    _finish(axes, f"{kind} from the baseline (largest {largest:.1e})")


def _draw_bands(axes: Axes, bands: list[SeedBand], looks: dict[Run, dict[str, Any]]) -> None:
    names = [run.name for run in looks]
    colours = {run.name: look["color"] for run, look in looks.items()}
    for row, band in enumerate(bands):
        low, high, value, *seeds = _drawable([band.low, band.high, band.value, *band.seed_values])
        axes.fill_betweenx([row - 0.35, row + 0.35], low, high, **_ALLOWED)
        axes.plot(seeds, [row] * len(seeds), "|", color="grey", ms=12)
        axes.plot(value, row, "o", color=colours[band.run], ms=8)
    axes.set_yticks(range(len(bands)), [str(names.index(band.run) + 1) for band in bands])
    axes.invert_yaxis()
    axes.set_title(f"{_label(bands[0].statistic)}, against the seeds (ticks) and their 99% band")


def _draw_bars(
    axes: Axes, title: str, key: str, unit: float, looks: dict[Run, dict[str, Any]]
) -> None:
    values = [(run.figure(key) or 0) / unit for run in looks]
    numbers = [str(number) for number in range(1, len(values) + 1)]
    bars = axes.bar(numbers, values, 0.6, color=[look["color"] for look in looks.values()])
    if len(values) <= 8:
        axes.bar_label(bars, [f"{value:,.0f}" if value else "" for value in values], size=9)
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    axes.set(title=title, ymargin=0.25)
