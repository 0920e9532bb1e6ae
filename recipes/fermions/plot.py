"""The energy of a run against the exact line."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from fusezoo.recipes.fermions.trap import Trap
from fusezoo.recipes.run.history import Row


def plot_energy(path: Path, rows: Sequence[Row], trap: Trap, energy: float, error: float) -> None:
    exact = trap.exact_energy
    steps, energies = ([row[name] for row in rows] for name in ("step", "energy"))
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{trap.particles} fermions, coupling {trap.coupling:g}")
    whole, close = figure.subplots(1, 2)
    for axes in (whole, close):
        axes.plot(steps, energies, linewidth=0.6, label="mean over the walkers")
        axes.axhline(exact, color="black", linestyle="--", label=f"exact: {exact:.5f}")
        label = f"final: {energy:.5f} ± {error:.5f}"
        axes.errorbar(steps[-1], energy, error, fmt="o", color="C3", capsize=4, label=label)
        axes.set(xlabel="step", ylabel="energy")
    close.axhspan(0.999 * exact, 1.001 * exact, color="C2", alpha=0.15, label="within 0.1%")
    reach = max(0.004 * exact, 1.5 * abs(energy - exact))
    close.set_ylim(exact - reach, exact + reach)
    close.ticklabel_format(axis="y", useOffset=False)
    whole.legend(*close.get_legend_handles_labels())
    figure.savefig(path, dpi=120)
