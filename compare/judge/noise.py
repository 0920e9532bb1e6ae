"""How far rounding alone moves two paired runs apart. docs/compare.md has the measurements."""

import math
from dataclasses import dataclass

from fusezoo.compare.readers.metrics_csv import Curve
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


_FLOAT64 = Noise(loss=1e-9, tensor=1e-6, later_gradient=1e-5, floor=1e-12)
_FLOAT32 = Noise(loss=1e-4, tensor=5e-4, later_gradient=2e-2, floor=1e-5)
_FLOAT16 = Noise(loss=1e-2, tensor=2e-2, later_gradient=0.2, floor=1e-4, bursts=True)
_BFLOAT16 = Noise(loss=3e-2, tensor=0.1, later_gradient=0.25, floor=1e-3, bursts=True)


def noise_of(*runs: Run) -> Noise:
    """The noise of the coarsest precision among the runs."""
    by_prefix = {"64": _FLOAT64, "16": _FLOAT16, "bf": _BFLOAT16}
    return max(by_prefix.get(run.precision[:2], _FLOAT32) for run in runs)


def allowed_differences(differences: Curve, steps: list[int], noise: Noise, scale: float) -> Curve:
    """What rounding can explain at each of `steps`, which ascend.

    Long training is chaotic: rounding grows steadily, and swings both ways. So a late difference
    may grow out of earlier swings, but may neither jump nor creep off to one side.
    """
    allowed, highest, lowest = {}, 0.0, 0.0
    unseen = list(reversed(differences.items()))
    for step in steps:
        while unseen and unseen[-1][0] <= step - _GROWTH_STEPS:
            _, difference = unseen.pop()
            highest, lowest = max(highest, difference), min(lowest, difference)
        grown = min(_GROWTH * min(highest, -lowest), _SATURATION * scale)
        allowed[step] = max(noise.loss * scale, grown if step > _STRICT_STEPS else 0.0)
    return allowed


def loss_scale(run: Run) -> float:
    """1 for a cross-entropy; follows a loss that is much smaller or larger."""
    sizes = sorted(abs(loss) for loss in run.loss.values() if math.isfinite(loss))
    if not sizes:
        return 1.0
    # Neither one spike nor a loss that falls to nothing should set the scale.
    return min(sizes[-1], max(1.0, sizes[len(sizes) // 2] / 10))
