"""Finds the step at which paired curves part."""

import bisect
import itertools
from dataclasses import dataclass

from fusezoo.compare.readers.metrics_csv import Curve

# A burst fills less than half of this many steps, and stays below this many tolerances.
_BURST_WINDOW = 40
_BURST_HEIGHT = 20


@dataclass
class Gap:
    step: int
    metric: str
    size: float
    allowed: float

    @property
    def too_wide(self) -> bool:
        return not self.size <= self.allowed


def measure_gaps(differences: dict[str, Curve], tolerances: Curve) -> list[Gap]:
    """The gaps of every metric, in order of step."""
    gaps = [
        Gap(step, metric, abs(difference), tolerances[step])
        for metric, curve in differences.items()
        for step, difference in curve.items()
    ]
    return sorted(gaps, key=lambda gap: gap.step)


def first_parting(gaps: list[Gap], allow_bursts: bool) -> Gap | None:
    steps = [gap.step for gap in gaps]
    wide_before = [0, *itertools.accumulate(int(gap.too_wide) for gap in gaps)]
    for start, gap in enumerate(gaps):
        if not gap.too_wide:
            continue
        end = bisect.bisect_left(steps, gap.step + _BURST_WINDOW)
        brief = 2 * (wide_before[end] - wide_before[start]) < end - start
        if not (allow_bursts and brief and gap.size <= _BURST_HEIGHT * gap.allowed):
            return gap
    return None
