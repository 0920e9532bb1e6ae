"""Draws a study or a ranking. No curve is smoothed."""

import io
import math
import warnings
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fusezoo.compare.curve import Values
from fusezoo.compare.judge.comparison import Comparison
from fusezoo.compare.judge.ranking import Ranking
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
_MOST_POINTS = 4000
_MOST_DOTS = 60

Looks = dict[Run, dict[str, Any]]


def as_png(outcome: Study | Ranking) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _draw_ranking(outcome) if isinstance(outcome, Ranking) else _draw(outcome)
        figure.savefig(buffer, format="png", dpi=120)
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
    bars = max(1.0, 0.3 + 0.12 * len(runs)) if measured else 1.0
    heights = [2.6, bars, bars]
    bands = list({c.band.run: c.band for c in study.comparisons if c.band}.values())
    if bands:
        layout.append(["bands", "bands"])
        heights.append(0.25 + 0.2 * len(bands))
    figure = Figure(figsize=(12, 1.7 * sum(heights) + 0.1 * len(runs)), layout="constrained")
    panels = figure.subplot_mosaic(layout, height_ratios=heights, width_ratios=[3, 2])
    # Later runs are thinner, so that curves which coincide all stay visible.
    looks: Looks = {
        run: {"color": _COLOURS[i % len(_COLOURS)], "linewidth": 1.2 if i else 3.2}
        for i, run in enumerate(runs)
    }
    _draw_by_step(panels["steps"], runs, looks)
    _mark_validation(panels["steps"], runs, looks)
    _finish(panels["steps"], f"{_label(runs[0].metric)} by step")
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
        for panel, heading, key, size in [
            ("throughput", title, "throughput", 1),
            ("memory", "Peak memory (MiB)", "peak_memory_bytes", 2**20),
        ]:
            values = [(run.figure(key) or math.nan) / size for run in runs]
            texts = ["" if math.isnan(value) else f"{value:,.0f}" for value in values]
            names = [_label(run.name, _LONGEST_NAME // 2) for run in runs]
            _draw_bars(panels[panel], heading, names, values, texts, looks)

    figure.suptitle(
        summary.headline(study), color=_VERDICT_COLOURS[study.verdict], size=15, weight="bold"
    )
    figure.legend(
        [Line2D([], [], color=looks[run]["color"], linewidth=3) for run in runs],
        [f" {_label(run.name)}" for run in runs],  # Matplotlib hides labels that begin with "_".
        loc="outside lower center",
        ncols=4 if max(len(run.name) for run in runs) < 25 else 2,
    )
    return figure


def _draw_ranking(ranking: Ranking) -> Figure:
    places, runs = ranking.places, ranking.runs
    heights = [3.8, 0.6 + 0.28 * len(places)]
    figure = Figure(figsize=(12, 0.5 + sum(heights)), layout="constrained")
    # Apart, so that long labels of the bars do not narrow the curves.
    grid = figure.add_gridspec(2, height_ratios=heights)
    above, below = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    validated = any(len(run.val_loss) > 1 for run in runs)
    panels = above.subplot_mosaic([["steps", "validation" if validated else "steps"]])
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.95, len(runs)))
    colours = _COLOURS if len(runs) <= len(_COLOURS) else list(shades)
    looks: Looks = {
        run: {"color": colours[i], "linewidth": 1.0 if i else 2.2, "zorder": 2 if i else 3}
        for i, run in enumerate(runs)
    }
    _draw_by_step(panels["steps"], runs, looks)
    _finish(panels["steps"], f"{_label(runs[0].metric)} by step")
    if validated:
        for run in runs:
            _line(panels["validation"], run.val_loss.steps, run.val_loss.values, looks[run])
        _finish(panels["validation"], "Validation loss by step")
    # One run that blew up would flatten all the others.
    for axes in panels.values():
        starts = _drawable([np.asarray(line.get_ydata())[:1].sum() for line in axes.lines])
        low, ceiling = axes.dataLim.ymin, 1.3 * np.median(np.nan_to_num(starts))
        if 0 <= low < ceiling < axes.dataLim.ymax / 2:
            axes.set_ylim(low - 0.05 * (ceiling - low), ceiling)
    finals = [0 if place.failure else place.loss for place in places]
    longest = 3 * np.median([abs(final) for final in finals if final] or 0)
    _draw_bars(
        below.add_subplot(label="ranking"),
        f"Final {_label(ranking.metric)}" + " (long bars are cut)" * bool(max(finals) > longest),
        [_label(place.label, 2 * _LONGEST_NAME) for place in places],
        [min(final, longest) for final in finals],
        [
            _label(place.failure or summary.number(place.loss), 2 * _LONGEST_NAME)
            for place in places
        ],
        looks,
    )
    figure.suptitle(_label(summary.headline(ranking), 2 * _LONGEST_NAME), size=13, weight="bold")
    return figure


def _label(text: str, longest: int = _LONGEST_NAME) -> str:
    text = summary.printable(text)
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 :]}"


def _drawable(values: ArrayLike) -> Values:
    values = np.asarray(values, np.float64)
    return np.where(np.abs(values) < _LARGEST_DRAWN, values, np.nan)


def _thinned(x: ArrayLike, y: ArrayLike) -> tuple[Values, Values]:
    """Of more points than pixels, the lowest and the highest of each stretch: spikes stay."""
    x, y = np.asarray(x), np.asarray(y)
    if len(y) > _MOST_POINTS:
        starts = np.linspace(0, len(y), _MOST_POINTS // 2, endpoint=False, dtype=int)
        parts = zip(starts, np.split(y, starts[1:]), strict=True)
        extremes = [start + np.array([part.argmin(), part.argmax()]) for start, part in parts]
        keep = np.union1d(extremes, [0, len(y) - 1])
        x, y = x[keep], y[keep]
    return _drawable(x), _drawable(y)


def _line(axes: Axes, x: ArrayLike, y: ArrayLike, look: dict[str, Any]) -> None:
    x, y = _thinned(x, y)
    axes.plot(x, y, marker="." if len(y) == 1 else "", **look)


def _finish(axes: Axes, title: str, xlabel: str = "step") -> None:
    axes.set(title=title, xlabel=xlabel)
    axes.grid(alpha=0.25)
    if xlabel == "step":
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=9, loc="best", frameon=True, edgecolor="none")


def _draw_by_step(axes: Axes, runs: list[Run], looks: Looks) -> None:
    for run in runs:
        _line(axes, run.loss.steps, run.loss.values, looks[run])
    # A NaN leaves no more than a gap in its line.
    broken = [
        (bad.first_step, name, run)
        for run in runs
        for name, curve in run.losses.items()
        if (bad := curve.where(~np.isfinite(curve.values)))
    ]
    for step, name, run in sorted(broken, key=lambda entry: entry[0])[:3]:
        label = f"not finite at step {step}: {_label(name)} of {_label(run.name)}"
        axes.axvline(step, color=looks[run]["color"], ls=":", label=label)
    if (exact := runs[0].figure("exact_energy")) is not None:
        axes.axhline(exact, color="black", linestyle="--", linewidth=1, label="exact energy")


def _mark_validation(axes: Axes, runs: list[Run], looks: Looks) -> None:
    for run in runs:
        every = 1 + len(run.val_loss) // _MOST_DOTS
        steps, dots = run.val_loss.steps[::-every], _drawable(run.val_loss.values[::-every])
        size = 10 if run is runs[0] else 6
        axes.plot(steps, dots, "o", color=looks[run]["color"], ms=size, mec="white")
    if any(run.val_loss for run in runs):
        axes.plot([], [], "o", color="grey", label="validation")


def _draw_by_time(axes: Axes, runs: list[Run], looks: Looks) -> None:
    for run in runs:
        times, losses = run.wall_time.at(run.loss.steps), run.loss.at(run.wall_time.steps)
        _line(axes, times.values, losses.values, looks[run] | {"linewidth": 1.0})
    _finish(axes, f"{_label(runs[0].metric)} by wall time", "seconds")


def _draw_differences(axes: Axes, comparisons: list[Comparison], looks: Looks) -> None:
    """Of the loss that parts first, or else the main one."""
    shown = [(c, c.diverging or c.gaps[0]) for c in comparisons if c.gaps]
    for comparison, gaps in shown:
        look = looks[comparison.run] | {"linewidth": 1.0}
        _line(axes, gaps.differences.steps, gaps.differences.values, look)
    if held := [gaps for c, gaps in shown if c.held_to_rounding]:
        widest = max(held, key=lambda gaps: gaps.allowed[-1])
        steps, limits = _thinned(widest.differences.steps, widest.allowed)
        axes.fill_between(steps, -limits, limits, label="allowed", **_ALLOWED)
        # Without this a large difference hides the step at which it left the band.
        if limits[0] > 0 and any(gaps.largest > 20 * limits[0] for gaps in held):
            axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(limits[0])))
            axes.yaxis.set_major_formatter("{x:g}")
    partings = [c.first_diverging_step for c in comparisons if c.first_diverging_step is not None]
    if partings:
        label = f"first diverges at step {min(partings)}"
        axes.axvline(min(partings), color=_VERDICT_COLOURS["disagree"], ls=":", label=label)
    # A wrong gradient may leave no mark on the curves, so it is said in words.
    for wrong in [c for c in comparisons if c.gradients][:3]:
        name, step = _label(wrong.gradients[0].parameter), wrong.gradient_step
        label = f"gradient of {name} differs at step {step}"
        axes.plot([], [], "X", color=looks[wrong.run]["color"], label=label)
    sizes = (np.abs(_drawable(gaps.differences.values)) for _, gaps in shown)
    largest = max((np.nanmax(size, initial=0) for size in sizes), default=0)
    metrics = _label(", ".join(dict.fromkeys(gaps.metric for _, gaps in shown)))
    kind = "" if all(c.paired for c in comparisons) else ", not paired"
    title = f"{metrics} minus the baseline's (largest {largest:.1e}{kind})"
    _finish(axes, title if shown else "No step is logged in both")


def _draw_bands(axes: Axes, bands: list[SeedBand], looks: Looks) -> None:
    colours = {run.name: look["color"] for run, look in looks.items()}
    for row, band in enumerate(bands):
        low, high, value, *seeds = _drawable([band.low, band.high, band.value, *band.seed_values])
        axes.fill_betweenx([row - 0.35, row + 0.35], low, high, **_ALLOWED)
        axes.plot(seeds, [row] * len(seeds), "|", color="grey", ms=12)
        axes.plot(value, row, "o", color=colours[band.run], ms=8)
    axes.set_yticks(range(len(bands)), [_label(band.run, 16) for band in bands])
    axes.invert_yaxis()
    axes.set_title(f"{_label(bands[0].statistic)}, against the seeds (ticks) and their 99% band")


def _draw_bars(
    axes: Axes, title: str, names: list[str], values: list[float], texts: list[str], looks: Looks
) -> None:
    colours = [look["color"] for look in looks.values()]
    bars = axes.barh(range(len(names)), np.nan_to_num(_drawable(values)), 0.65, color=colours)
    axes.bar_label(bars, texts, size=9, padding=3)
    axes.set_yticks(range(len(names)), names, size=9)
    axes.set(title=title, xmargin=0.18, xticks=[], ylim=(len(names) - 0.5, -0.5))
    axes.spines["bottom"].set_visible(False)
