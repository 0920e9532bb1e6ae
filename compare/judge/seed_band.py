"""The range in which one more seed is expected to end."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fusezoo.compare.readers.runs import Run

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


def seed_band(seeds: Sequence[Run], run: Run, rounding: float) -> SeedBand:
    statistic, (*values, value) = _final_losses([*seeds, run])
    t = _T_99[max(freedom for freedom in _T_99 if freedom < len(values))]
    half_width = t * statistics.stdev(values) * math.sqrt(1 + 1 / len(values)) + rounding
    mean = statistics.fmean(values)
    return SeedBand(statistic, values, mean - half_width, mean + half_width, run.name, value)


def _final_losses(runs: list[Run]) -> tuple[str, list[float]]:
    """One number a run: a test at every step would fail by chance at some of them."""
    last_step = min(run.last_step for run in runs)
    validated = max(set.intersection(*(set(run.val_loss) for run in runs)), default=-1)
    if validated >= 0.9 * last_step:
        return f"val_loss at step {validated}", [run.val_loss[validated] for run in runs]
    start = int(0.9 * last_step)
    tails = [[loss for step, loss in run.loss.items() if step >= start] for run in runs]
    return f"mean {runs[0].metric} from step {start}", list(map(statistics.fmean, tails))
