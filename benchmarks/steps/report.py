"""The figures of whole steps as text, as JSON and as a plot."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.steps.contender import COMPILED, OURS, OURS_ON_MKL, STOCK
from benchmarks.steps.contest import Figures
from benchmarks.steps.models import MODELS
from benchmarks.steps.profile import in_attention, outside_products

Results = dict[str, dict[str, Figures]]  # by model and contender

HEADER = (
    f"{'model':<12}{'contender':<13}{'ms':>6}{'':>6}{'speed':>8}{'MiB':>7}{'memory':>8}"
    "  outside products (attention)"
)
_BARS = {
    COMPILED: ("torch.compile", "#bdbdbd"),
    OURS_ON_MKL: ("fusezoo without oneDNN", "#9ecae1"),
    OURS: ("fusezoo", "#2171b5"),
}
_LONGEST_BAR = 6  # a widened bfloat16 step would flatten the others


def _ratios(figures: dict[str, Figures], name: str) -> tuple[float, float]:
    """Speed and memory, where stock's are 1."""
    stock, own = figures[STOCK], figures[name]
    return stock.median / own.median, own.peak_bytes / stock.peak_bytes


def lines(model: str, figures: dict[str, Figures], with_ops: bool) -> Iterator[str]:
    for name, own in figures.items():
        speed, memory = _ratios(figures, name)
        spread = "once"
        if len(own.samples) > 1:
            low, _, high = statistics.quantiles(own.samples)
            spread = f"±{(high - low) / own.median / 2:.0%}"
        line = f"{model:<12}{name:<13}{own.median * 1e3:6.0f}{spread:>6}{speed:7.2f}x"
        line += f"{own.peak_bytes / 2**20:7.0f}{memory:8.2f}"
        if own.shares:
            line += f"  {outside_products(own.shares):.0%} ({in_attention(own.shares):.0%})"
        yield line
        if with_ops:
            yield from (f"{share:31.1%}  {op}" for op, share in own.shares.items() if share > 0.003)


def load(path: Path, setting: str) -> Results:
    """Earlier results of the same setting, so that models can be measured one at a time."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        model: {
            name: Figures(own["samples"], own["peak_bytes"], own["shares"])
            for name, own in figures.items()
        }
        for model, figures in (
            stored["results"] if stored.get("setting") == setting else {}
        ).items()
    }


def save(path: Path, setting: str, results: Results) -> None:
    def entry(figures: dict[str, Figures], name: str) -> dict[str, object]:
        own, (speed, memory) = figures[name], _ratios(figures, name)
        outside = outside_products(own.shares) if own.shares else None
        return {"speed": speed, "memory": memory, "outside_products": outside, **asdict(own)}

    entries = {model: {name: entry(row, name) for name in row} for model, row in results.items()}
    path.write_text(json.dumps({"setting": setting, "results": entries}, indent=1))


def _speed_label(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio <= _LONGEST_BAR else f"{ratio:.0f}x (cut short)"


def plot(path: Path, setting: str, results: Results) -> None:
    models = [model for model in MODELS if model in results]
    names = [name for name in _BARS if any(name in row for row in results.values())]
    figure = Figure(figsize=(9, 1.5 + 0.24 * len(names) * len(models)), layout="constrained")
    titles = "Speed of a training step (stock is 1)", "Peak memory of a step (stock is 1)"
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for place, name in enumerate(names):
            rows = [row for row, model in enumerate(models) if name in results[model]]
            height, (label, color) = 0.8 / len(names), _BARS[name]
            ratios = [_ratios(results[models[row]], name)[column] for row in rows]
            bars = axes.barh(
                [row - 0.4 + (place + 0.5) * height for row in rows],
                [min(ratio, _LONGEST_BAR) for ratio in ratios],
                height,
                color=color,
                label=None if column else label,
            )
            axes.bar_label(
                bars,
                [f"{ratio:.2f}" if column else _speed_label(ratio) for ratio in ratios],
                padding=3,
                fontsize=8,
                bbox={"color": "white", "pad": 0},
            )
        axes.axvline(1, color="black", linewidth=0.8, zorder=2)
        axes.set_title(titles[column], fontsize=10)
        axes.set_yticks(range(len(models)), [MODELS[model].title for model in models])
        axes.set_ylim(len(models) - 0.5, -0.5)
        axes.margins(x=0.12 if column else 0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(setting, fontsize=8, color="#636363")
    figure.savefig(path, dpi=110)
