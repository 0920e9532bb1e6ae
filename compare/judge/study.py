"""Chooses which run is held against which, and sums up the verdicts."""

from dataclasses import dataclass

from fusezoo.compare.judge.comparison import Comparison, Verdict, judge, pair_up
from fusezoo.compare.judge.faults import faults_of
from fusezoo.compare.judge.seed_band import FEWEST_SEEDS
from fusezoo.compare.readers.runs import Run


@dataclass
class Study:
    runs: list[Run]
    comparisons: list[Comparison]
    faults: list[str]
    warnings: list[str]

    @property
    def verdict(self) -> Verdict:
        verdicts = {comparison.verdict for comparison in self.comparisons}
        if self.faults or "disagree" in verdicts:
            return "disagree"
        return "undecidable" if "undecidable" in verdicts else "agree"

    @property
    def config_differences(self) -> dict[str, list[str | None]]:
        """Each key on which the runs differ, with every run's value."""
        keys = dict.fromkeys(key for run in self.runs for key in run.config)
        return {
            key: [run.config.get(key) for run in self.runs]
            for key in keys
            if len({run.config.get(key) for run in self.runs if run.config}) > 1
        }


def study_runs(runs: list[Run], tolerance: float | None = None) -> Study:
    """The first run and its other seeds are the baseline; every other run is held against them."""
    baselines = _seeds_of(runs[0], runs)
    others = [run for run in runs if run not in baselines] or runs[1:]
    comparisons = []
    for run in others:
        seeds = [baseline for baseline in baselines if baseline is not run]
        candidates = [pair_up(baseline, run, tolerance) for baseline in seeds]
        comparison = min(candidates, key=_closeness)
        if len(seeds) >= FEWEST_SEEDS or run in baselines:
            judge(comparison, seeds, judged=run)
        else:
            judge(comparison, _seeds_of(run, others), judged=comparison.baseline)
        comparisons.append(comparison)
    faults = [fault for run in runs for fault in faults_of(run)]
    return Study(runs, comparisons, faults, _warnings(runs))


def _closeness(comparison: Comparison) -> tuple[bool, bool, float]:
    same_seed = comparison.baseline.config.get("seed") == comparison.run.config.get("seed")
    distance = comparison.max_difference if comparison.paired else None
    return not comparison.paired, not same_seed, distance or 0.0


def _seeds_of(first: Run, runs: list[Run]) -> list[Run]:
    """`first`, and the runs from the same place that differ from it in their seed alone."""

    def setting(run: Run) -> object:
        return run.sweep, {key: value for key, value in run.config.items() if key != "seed"}

    seeds = [first]
    for run in runs:
        if setting(run) != setting(first):
            continue
        if "seed" in run.config:
            is_new = all(run.config["seed"] != seed.config.get("seed") for seed in seeds)
        else:
            # Lightning's versions in one folder need not say their seed.
            is_new = run.sweep is not None and not any(
                pair_up(seed, run, tolerance=None).paired for seed in seeds
            )
        if is_new:
            seeds.append(run)
    return seeds


def _warnings(runs: list[Run]) -> list[str]:
    warnings = [
        f"{run.name} asked for fused layers, but no compiled kernel ran"
        for run in runs
        if run.config.get("layers") == "fused" and run.summary and not run.kernel_calls
    ]
    if len({run.path.resolve() for run in runs}) < len(runs):
        warnings.append("the same run is given more than once")
    return warnings
