"""Uses the evidence of two runs: are they paired, and do their gradients match?"""

import math
from dataclasses import dataclass

from fusezoo.compare.judge.noise import Noise
from fusezoo.compare.readers.evidence_file import Evidence, Summaries


@dataclass
class TensorDifference:
    parameter: str
    relative_difference: float
    baseline_norm: float
    norm: float


def why_unpaired(a: Evidence, b: Evidence, noise: Noise) -> dict[str, str]:
    """What the runs did not share, with the words for it; nothing if they are paired."""
    reasons = {}
    if a.weights and b.weights and a.weights.keys() != b.weights.keys():
        reasons["models"] = "the models have different parameters"
    elif _differences(a.weights, b.weights, noise.tensor, floor=0):
        reasons["weights"] = "the initial weights differ"
    for what, gaps in [("batches", a.batches.minus(b.batches)), ("masks", a.masks.minus(b.masks))]:
        if unlike := gaps.where(gaps.values != 0):
            reasons[what] = f"the {what} differ from step {unlike.first_step}"
    return reasons


def comparable_gradient_steps(a: Evidence, b: Evidence, noise: Noise) -> list[int]:
    steps = sorted(a.gradients.keys() & b.gradients.keys())
    return steps[:2] if noise.bursts else steps


def gradient_differences(
    a: Evidence, b: Evidence, step: int, noise: Noise
) -> list[TensorDifference]:
    """The parameters whose gradients differ by more than rounding, worst first."""
    tolerance = noise.tensor if step == 1 else noise.later_gradient
    return _differences(a.gradients[step], b.gradients[step], tolerance, noise.floor)


def common_factor(found: list[TensorDifference]) -> float | None:
    """The one factor by which several gradients all differ, if there is one."""
    ratios = [d.norm / d.baseline_norm if d.baseline_norm else math.nan for d in found]
    if len(ratios) < 2 or not all(abs(ratio - ratios[0]) < 0.05 * ratio for ratio in ratios):
        return None
    return ratios[0] if abs(ratios[0] - 1) > 0.25 else None


def _differences(
    baseline: Summaries, other: Summaries, tolerance: float, floor: float
) -> list[TensorDifference]:
    joint_norm = min(
        math.hypot(*(summary[0] for summary in side.values() if summary))
        for side in (baseline, other)
    )
    found = []
    for name in filter(other.__contains__, baseline):
        a, b = baseline[name], other[name]
        if not a or not b:
            norms = (summary[0] if summary else math.nan for summary in (a, b))
            found.append(TensorDifference(name, math.inf, *norms))
            continue
        size = max(a[0], b[0])
        # The norms give a sure lower bound; the projections also see a change of direction.
        distance = max(abs(a[0] - b[0]), math.dist(a[1:], b[1:]))
        if size > 0 and distance > tolerance * size + floor * joint_norm:
            found.append(TensorDifference(name, distance / size, a[0], b[0]))
    return sorted(found, key=lambda difference: -difference.relative_difference)
