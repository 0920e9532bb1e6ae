"""Checks and times cases, and sums them up by group."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from benchmarks.case import OURS, Case
from benchmarks.timing import Timing, interleaved

LIMIT = "limit"


@dataclass(frozen=True)
class Result:
    group: str
    label: str
    target: float
    timings: dict[str, Timing]
    best_peer: str
    bytes_moved: int
    floor: float = 1.0

    def ratio(self, name: str = OURS) -> float:
        """How many times faster than the best peer."""
        return self.timings[self.best_peer].median / self.timings[name].median


@dataclass(frozen=True)
class Summary:
    group: str
    target: float
    mean: float  # geometric
    worst: float
    floor: float
    limit: float | None

    @property
    def met(self) -> bool:
        return self.mean >= self.target and self.worst >= min(self.target, self.floor)


def _plain_pass(bytes_moved: int, device: torch.device) -> Callable[[], object]:
    source = torch.ones(bytes_moved // 8, device=device)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def measure(case: Case, seconds: float, device: torch.device) -> Result:
    torch.manual_seed(0)
    contest = case.build()
    contest.check()
    runs = {**contest.runs, **contest.context}
    if contest.bytes_moved:
        runs[LIMIT] = _plain_pass(contest.bytes_moved, device)
    timings = interleaved(runs, seconds, device)
    best = min((name for name in contest.runs if name != OURS), key=lambda n: timings[n].median)
    return Result(
        case.group, case.label, case.target, timings, best, contest.bytes_moved, case.floor
    )


def summarize(results: Iterable[Result]) -> list[Summary]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return [_summary(members) for members in groups.values()]


def _summary(members: list[Result]) -> Summary:
    first, ratios = members[0], [member.ratio() for member in members]
    limits = [member.ratio(LIMIT) for member in members if LIMIT in member.timings]
    limit = statistics.geometric_mean(limits) if limits else None
    mean = statistics.geometric_mean(ratios)
    return Summary(first.group, first.target, mean, min(ratios), first.floor, limit)
