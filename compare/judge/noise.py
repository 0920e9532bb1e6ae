"""How far rounding alone moves two paired runs apart. docs/compare.md has the measurements."""

from dataclasses import dataclass

import numpy as np

from fusezoo.compare.curve import Curve, Steps, Values
from fusezoo.compare.readers.runs import Run

_STRICT_STEPS = 300
# Later, a difference may be this many times the swing seen this many steps before, up to a limit.
_GROWTH, _GROWTH_STEPS, _SATURATION = 30, 10, 5e-2


@dataclass(frozen=True, order=True)
class Noise:
    loss: float
    """Absolute, for losses between 1 and 10."""
    tensor: float
    """Relative, for a weight or gradient computed from the same start."""
    later_gradient: float
    """Relative, once the weights have drifted."""
    floor: float
    """As a share of all tensors' joint norm: a gradient that is truly zero is all noise."""
    bursts: bool = False
    """A few unstable steps can blow 16-bit rounding up a hundredfold before it dies down again.
    The losses then meet again, but the weights are too far apart to compare gradients."""


NOISE = {
    "64": Noise(loss=1e-9, tensor=1e-6, later_gradient=1e-5, floor=1e-12),
    "32": Noise(loss=1e-4, tensor=5e-4, later_gradient=2e-2, floor=1e-5),
    "16": Noise(loss=1e-2, tensor=2e-2, later_gradient=0.2, floor=1e-4, bursts=True),
    "bf16": Noise(loss=3e-2, tensor=0.1, later_gradient=0.25, floor=1e-3, bursts=True),
}


def noise_of(*runs: Run) -> Noise:
    """The noise of the coarsest precision among the runs."""
    return max(NOISE[run.precision or "32"] for run in runs)


def grown_by_chaos(differences: Curve, scale: float, steps: Steps) -> Values:
    """What rounding may have grown to at each of `steps`, as a share of the loss's `scale`.

    Long training is chaotic: rounding grows steadily, and swings both ways. So a late difference
    may grow out of earlier swings, but may neither jump nor creep off to one side.
    """
    values = np.append(0.0, differences.values)
    swings = np.minimum(np.fmax.accumulate(values), -np.fmin.accumulate(values))
    seen = swings[np.searchsorted(differences.steps, steps - _GROWTH_STEPS, "right")]
    with np.errstate(all="ignore"):
        grown = np.minimum(_GROWTH * seen / (scale or np.inf), _SATURATION)
    return np.where(steps > _STRICT_STEPS, grown, 0.0)


def loss_scale(curve: Curve) -> float:
    """1 for a cross-entropy; follows a loss that is much smaller or larger."""
    sizes = np.abs(curve.values[np.isfinite(curve.values)])
    if not sizes.size:
        return 1.0
    # Neither one spike nor a loss that falls to nothing should set the scale.
    return float(min(sizes.max(), max(1.0, np.quantile(sizes, 0.5, method="higher") / 10)))


def resolution(curve: Curve) -> float:
    """What writing may have cost: TensorBoard keeps float32, and older Trainers four decimals."""
    values = curve.values[np.abs(curve.values) < 1e30]
    largest = np.abs(values).max(initial=0)
    if largest > 0.1 and np.array_equal(values, values.round(4)):
        return 1.001e-4
    if values.size and np.array_equal(values, values.astype(np.float32)):
        return float(np.spacing(np.float32(np.median(np.abs(values)))))
    return 0.0
