"""Lets a model's contenders take turns. Sharing a heap would move their times by a third."""

import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from benchmarks.steps.contender import OURS, OURS_ON_MKL, Setup, call

_LEAST_ROUNDS = 5
_SLOW = 20  # seconds: such a step is timed once
_SETTLING = 0.01  # seconds for which the last contender's idle threads may still spin


@dataclass(frozen=True)
class Figures:
    samples: list[float]  # seconds a step
    peak_bytes: int
    shares: dict[str, float]  # of a step's time, by op; empty if it was not profiled

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def contest(
    setups: Sequence[Setup], seconds: float, profiles_all: bool, goes_on: Callable[[], bool]
) -> dict[str, Figures]:
    """Asks `goes_on` once all have compiled, warmed up and given the same answer."""
    # Each process is a fork of one that has only imported.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.steps.contender", "transformers.modeling_utils"])
    with ExitStack() as stack:
        pools = {setup: stack.enter_context(ProcessPoolExecutor(1, context)) for setup in setups}

        def ask(setup: Setup, method: str) -> Any:
            time.sleep(_SETTLING)
            return pools[setup].submit(call, setup, method).result()

        answers, peaks = zip(*(ask(setup, "prepare") for setup in setups), strict=True)
        require_agreement(setups, answers)
        if not goes_on():
            return {}
        samples: dict[Setup, list[float]] = {setup: [] for setup in setups}
        for setup in turns(samples, seconds):
            samples[setup].append(ask(setup, "seconds"))
        figures = {}
        for setup, peak in zip(setups, peaks, strict=True):
            is_profiled = profiles_all or setup.contender in (OURS, OURS_ON_MKL)
            shares = ask(setup, "time_shares") if is_profiled else {}
            figures[setup.contender] = Figures(samples[setup], peak, shares)
        return figures


def turns(samples: dict[Setup, list[float]], seconds: float) -> Iterator[Setup]:
    """Shuffled rounds, until the samples that the caller adds have taken `seconds`."""
    order, shuffle = list(samples), random.Random(0).shuffle
    rounds = 0
    while order and (rounds < _LEAST_ROUNDS or sum(sum(samples[s]) for s in order) < seconds):
        shuffle(order)
        yield from order
        order = [setup for setup in order if min(samples[setup]) < _SLOW]
        rounds += 1


def require_agreement(setups: Sequence[Setup], answers: Sequence[list[float]]) -> None:
    first = setups[0]
    tolerance = 1e-2 if first.model.endswith("bf16") else 1e-4
    for setup, answer in zip(setups, answers, strict=True):
        pairs = zip(answer, answers[0], strict=bool(answer))
        if not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
            raise AssertionError(
                f"{first.model}: {setup.contender} gives {answer}, {first.contender} {answers[0]}"
            )
