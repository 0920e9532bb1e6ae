"""How far rounding alone moves two paired runs apart. docs/compare.md has the measurements."""

import math
from dataclasses import dataclass

from fusezoo.recipes.compare.runs import Run

# Rounding errors feed back through training, so longer runs are allowed to drift further.
_STEPS_BEFORE_DRIFT = 300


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


_FLOAT64 = Noise(loss=1e-9, tensor=1e-6, later_gradient=1e-5, floor=1e-12)
_FLOAT32 = Noise(loss=1e-4, tensor=5e-4, later_gradient=2e-2, floor=1e-6)
_FLOAT16 = Noise(loss=1e-2, tensor=2e-2, later_gradient=0.2, floor=1e-4, bursts=True)
_BFLOAT16 = Noise(loss=3e-2, tensor=0.1, later_gradient=0.25, floor=1e-3, bursts=True)


def noise_of(*runs: Run) -> Noise:
    """The noise of the coarsest precision among the runs."""
    by_prefix = {"64": _FLOAT64, "16": _FLOAT16, "bf": _BFLOAT16}
    return max(by_prefix.get(run.precision[:2], _FLOAT32) for run in runs)


def drift(step: int) -> float:
    return max(1.0, step / _STEPS_BEFORE_DRIFT)


def loss_scale(run: Run) -> float:
    """1 for a cross-entropy; follows a loss that is much smaller or larger."""
    sizes = sorted(abs(loss) for loss in run.loss.values() if math.isfinite(loss))
    if not sizes:
        return 1.0
    # Neither one spike nor a loss that falls to nothing should set the scale.
    return min(sizes[-1], max(1.0, sizes[len(sizes) // 2] / 10))
