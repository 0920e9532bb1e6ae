"""Values by step, as arrays: a log may have millions of rows."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Steps = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Curve:
    steps: Steps
    """Ascending, and each once."""
    values: Values

    @staticmethod
    def of(steps: ArrayLike = (), values: ArrayLike = ()) -> "Curve":
        """Where a step repeats, its last value counts, but never hides a NaN or an infinity."""
        steps, values = np.asarray(steps, np.int64), np.asarray(values, np.float64)
        if (steps[1:] > steps[:-1]).all():
            return Curve(steps, values)
        order = np.lexsort((~np.isfinite(values), steps))
        last = order[np.append(np.diff(steps[order]) > 0, True)]
        return Curve(steps[last], values[last])

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def first_step(self) -> int:
        return int(self.steps[0])

    @property
    def last_step(self) -> int:
        return int(self.steps[-1])

    @property
    def last_value(self) -> float:
        return float(self.values[-1])

    @functools.cached_property
    def interval(self) -> int:
        """The usual number of steps from one point to the next."""
        if len(self) < 2:
            return max(1, self.last_step)
        return int(np.quantile(np.diff(self.steps), 0.5, method="higher"))

    def where(self, keep: NDArray[np.bool_]) -> "Curve":
        return self if keep.all() else Curve(self.steps[keep], self.values[keep])

    def at(self, steps: Steps) -> "Curve":
        """The points at those of `steps` that it has."""
        return self if np.array_equal(self.steps, steps) else self.where(np.isin(self.steps, steps))

    def minus(self, other: "Curve") -> "Curve":
        ours, theirs = self.at(other.steps), other.at(self.steps)
        with np.errstate(all="ignore"):
            return Curve(ours.steps, ours.values - theirs.values)

    def then(self, later: "Curve") -> "Curve":
        """This curve, up to where a resumed run takes over."""
        if not later:
            return self
        kept = self.where(self.steps < later.first_step)
        return Curve(np.append(kept.steps, later.steps), np.append(kept.values, later.values))
