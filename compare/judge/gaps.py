"""The differences in each loss that two runs share, and the step at which they part."""

from dataclasses import dataclass

import numpy as np

from fusezoo.compare.curve import Curve, Steps, Values
from fusezoo.compare.judge.noise import grown_by_chaos, loss_scale, noise_of, resolution
from fusezoo.compare.readers import columns
from fusezoo.compare.readers.runs import Run

# A burst fills less than half of this many steps, and stays below this many tolerances.
_BURST_WINDOW = 40
_BURST_HEIGHT = 20
# A term that is zero but for rounding is held to this share of the main loss's scale.
_SMALLEST_SCALE = 1e-3


@dataclass
class Gaps:
    """A run's loss minus the baseline's, and how large that may be at each of those steps."""

    metric: str
    baseline_metric: str
    differences: Curve
    allowed: Values
    strict: float
    """What is allowed before chaos sets in."""

    @property
    def largest(self) -> float:
        return float(np.abs(self.differences.values).max())

    @property
    def too_wide(self) -> Steps:
        return self.differences.steps[~(np.abs(self.differences.values) <= self.allowed)]

    def at(self, step: int) -> tuple[float, float]:
        """The size of the difference, and what is allowed."""
        index = np.searchsorted(self.differences.steps, step)
        return abs(float(self.differences.values[index])), float(self.allowed[index])


def shared_losses(a: Run, b: Run) -> dict[str, str]:
    """For each loss of `a` that `b` has too, its name there. The main one comes first."""
    found: dict[str, str] = {}
    for key in (columns.plain, columns.meaning):
        for name in a.losses:
            free = (other for other in b.losses if other not in found.values())
            if name not in found and (same := [other for other in free if key(other) == key(name)]):
                found[name] = same[0]
    trained = [[n for n in run.losses if columns.split_of(n) == "train"] for run in (a, b)]
    if len(trained[0]) == len(trained[1]) == 1:
        found[trained[0][0]] = trained[1][0]
    return {name: found[name] for name in a.losses if name in found}


def measure_gaps(baseline: Run, run: Run, tolerance: float | None) -> list[Gaps]:
    """For the shared losses that have a step in common."""
    found: list[Gaps] = []
    main_scale = 0.0
    for ours, theirs in shared_losses(baseline, run).items():
        a, b = baseline.losses[ours], run.losses[theirs]
        is_trained = columns.split_of(ours) == "train"
        if not (differences := _subtract(b, a) if is_trained else b.minus(a)):
            continue
        if tolerance is not None:
            allowed = np.full(len(differences), tolerance)
            found.append(Gaps(theirs, ours, differences, allowed, tolerance))
            continue
        scale = max(loss_scale(a), main_scale * (_SMALLEST_SCALE if is_trained else 1))
        strict = max(noise_of(baseline, run).loss * scale, resolution(a), resolution(b))
        grown = grown_by_chaos(differences, scale, differences.steps)
        if found:
            by_main = grown_by_chaos(found[0].differences, main_scale, differences.steps)
            grown = np.maximum(grown, by_main)
        else:
            main_scale = scale
        found.append(Gaps(theirs, ours, differences, np.fmax(strict, grown * scale), strict))
    return found


def _subtract(a: Curve, b: Curve) -> Curve:
    """Some loggers write a step's own loss, and some, like the Trainer, the mean since the last.

    That matters only between runs that log at different intervals, where the better fit shows it.
    """
    plain = a.minus(b)
    if a.interval == b.interval or len(plain) < 2:
        return plain
    with np.errstate(all="ignore"):
        means = Curve(plain.steps, _means(a, plain.steps) - _means(b, plain.steps))
        return means if np.abs(means.values).mean() < np.abs(plain.values).mean() else plain


def _means(curve: Curve, ends: Steps) -> Values:
    spans = np.diff(curve.steps, prepend=max(curve.first_step - curve.interval, -1))
    last = np.searchsorted(curve.steps, ends)
    totals, counts = np.cumsum(curve.values * spans)[last], np.cumsum(spans)[last]
    return np.diff(totals, prepend=0) / np.diff(counts, prepend=0)


def gap_in_overall_means(a: Run, b: Run, main: Gaps) -> float | None:
    """Of two runs whose curves agree, unless rounding or a resume accounts for it."""
    if not (gap := a.overall_mean.minus(b.overall_mean)):
        return None
    steps, allowed = gap.last_step, max(main.allowed.max(), main.largest)
    with np.errstate(all="ignore"):
        for whole, resumed in [(a, b), (b, a)]:
            loss, mean = resumed.loss, resumed.overall_mean.last_value
            starts = np.append(0, loss.steps[loss.steps < steps])
            before = np.append(0, np.cumsum(loss.values[: len(starts) - 1] * np.diff(starts)))
            since = whole.overall_mean.last_value * steps - before
            # By its version, the Trainer divides by the steps since it last started, or by all.
            for count in (steps - starts, steps):
                if (np.abs(since - mean * count) <= allowed * steps).any():
                    return None
    return abs(gap.last_value)


def first_parting(gaps: Gaps, main: Gaps, allow_bursts: bool) -> int | None:
    wide = gaps.too_wide
    if allow_bursts and wide.size:
        # A loss that is seldom logged cannot show that a burst is brief, but the main one can.
        is_seldom = gaps.differences.interval > main.differences.interval
        witness = main if is_seldom else gaps

        def count(steps: Steps, start: Steps) -> Steps:
            return np.searchsorted(steps, start + _BURST_WINDOW) - np.searchsorted(steps, start)

        start = wide - _BURST_WINDOW // 2 * is_seldom
        outside = count(witness.too_wide, start)
        brief = (outside > 0) & (2 * outside < count(witness.differences.steps, start))
        index = np.searchsorted(gaps.differences.steps, wide)
        low = np.abs(gaps.differences.values[index]) <= _BURST_HEIGHT * gaps.allowed[index]
        wide = wide[~(brief & low)]
    return int(wide[0]) if wide.size else None
