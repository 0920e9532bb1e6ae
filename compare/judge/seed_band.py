"""The range in which one more seed is expected to end."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusezoo.compare.curve import Curve

FEWEST_SEEDS = 3
# Student's t for a two-sided 99% interval, by degrees of freedom.
_T_99 = {2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 8: 3.355, 11: 3.106, 19: 2.861}


@dataclass
class SeedBand:
    """A 99% prediction interval for `statistic`, and the `value` of `run` to hold against it."""

    statistic: str
    seed_values: list[float]
    low: float
    high: float
    run: str
    value: float

    @property
    def holds(self) -> bool:
        return self.low <= self.value <= self.high


def seed_band(statistic: str, values: Sequence[float], run: str, rounding: float) -> SeedBand:
    """`values` has one for each seed, and then that of `run`."""
    *seeds, value = values
    t = _T_99[max(freedom for freedom in _T_99 if freedom < len(seeds))]
    half_width = t * statistics.stdev(seeds) * math.sqrt(1 + 1 / len(seeds)) + rounding
    mean = statistics.mean(seeds)
    return SeedBand(statistic, seeds, mean - half_width, mean + half_width, run, value)


def final_values(name: str, curves: list[Curve], is_noisy: bool) -> tuple[str, list[float]] | None:
    """One number a run: a test at every step would fail by chance at some of them."""
    if is_noisy:
        start = int(0.9 * min(curve.last_step for curve in curves))
        tails = (curve.values[curve.steps >= start] for curve in curves)
        return f"mean {name} from step {start}", [float((t / len(t)).sum()) for t in tails]
    last = functools.reduce(np.intersect1d, (curve.steps for curve in curves))[-1:]
    if not last.size:
        return None
    return f"{name} at step {last[0]}", [curve.at(last).last_value for curve in curves]
