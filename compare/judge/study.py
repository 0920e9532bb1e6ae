"""Chooses which run is held against which, and sums up the verdicts."""

from dataclasses import dataclass

from fusezoo.compare.judge.advice import advise
from fusezoo.compare.judge.comparison import Comparison, Verdict, judge, pair_up
from fusezoo.compare.judge.faults import faults_of
from fusezoo.compare.judge.seed_band import FEWEST_SEEDS
from fusezoo.compare.judge.settings import swept_keys
from fusezoo.compare.readers.runs import Run


@dataclass
class Study:
    runs: list[Run]
    comparisons: list[Comparison]
    faults: list[str]
    warnings: list[str]
    hint: str | None

    @property
    def verdict(self) -> Verdict:
        verdicts = {comparison.verdict for comparison in self.comparisons}
        if self.faults or "disagree" in verdicts:
            return "disagree"
        return "undecidable" if "undecidable" in verdicts else "agree"


def study_runs(runs: list[Run], tolerance: float | None, command: str) -> Study:
    """The first run and its other seeds are the baseline; every other run is held against them."""
    # Nothing says that the runs of one export are seeds, unless it is held against another.
    presume = any(run.path != runs[0].path for run in runs)
    baselines = _seeds_of(runs[0], runs, presume)
    # Among seeds alone, the first may be the odd one as well as any.
    each_seed = runs if len(runs) > FEWEST_SEEDS else runs[1:]
    others = [run for run in runs if run not in baselines] or each_seed

    def compare(run: Run) -> Comparison:
        seeds = [baseline for baseline in baselines if baseline is not run]
        comparison = min((pair_up(baseline, run, tolerance) for baseline in seeds), key=_closeness)
        judged = run
        if not (comparison.paired or len(seeds) >= FEWEST_SEEDS or run in baselines):
            seeds, judged = _seeds_of(run, others, presume), comparison.baseline
        judge(comparison, seeds, judged, allow_bursts=tolerance is None)
        advise(comparison, command)
        return comparison

    comparisons = list(map(compare, others))
    if len(baselines) > 1 and "seed" not in runs[0].config and all(c.paired for c in comparisons):
        # A run that was only presumed a seed, and served as none, must not go unjudged.
        used = {run for c in comparisons for run in (c.baseline, c.run)}
        comparisons += [compare(run) for run in baselines if run not in used]
    faults = [fault for run in runs for fault in faults_of(run)]
    study = Study(runs, comparisons, faults, warnings_about(runs), hint=None)
    study.hint = _hint_to_rank(study, command)
    return study


def _closeness(comparison: Comparison) -> tuple[bool, bool, float]:
    same_seed = comparison.baseline.config.get("seed") == comparison.run.config.get("seed")
    distance = comparison.max_difference if comparison.paired else None
    return not comparison.paired, not same_seed, distance or 0.0


def _seeds_of(first: Run, runs: list[Run], presume: bool) -> list[Run]:
    """`first`, and the runs from the same place that differ from it in their seed alone."""

    def setting(run: Run) -> object:
        return run.sweep, {k: value for k, value in run.config.items() if not k.endswith("seed")}

    seeds = [first]
    for run in runs:
        if run is first or setting(run) != setting(first):
            continue
        if "seed" in run.config:
            is_new = all(run.config["seed"] != seed.config.get("seed") for seed in seeds)
        else:
            # Lightning's versions in one folder need not say their seed.
            is_new = (
                presume
                and run.sweep is not None
                and not any(pair_up(seed, run, tolerance=None).paired for seed in seeds)
            )
        if is_new:
            seeds.append(run)
    return seeds


def _hint_to_rank(study: Study, command: str) -> str | None:
    runs = study.runs
    swept = swept_keys(runs)
    if study.verdict == "agree":  # Then one batch was split in two ways.
        swept = [key for key in swept if "batch" not in key and "accumulat" not in key]
    is_sweep = any(run.sweep for run in runs) or len(runs) > 2
    if swept and (is_sweep or study.verdict != "agree"):
        return f"the runs differ in {', '.join(swept[:3])}; if on purpose, run: {command} --rank"
    if is_sweep and study.verdict != "agree" and not any("seed" in run.config for run in runs):
        return f"if the runs differ on purpose, run: {command} --rank"
    return None


def warnings_about(runs: list[Run]) -> list[str]:
    warnings = [f"{run.name}: {note}" for run in runs for note in run.notes]
    warnings += [
        f"{run.name} asked for fused layers, but no compiled kernel ran"
        for run in runs
        if run.config.get("layers") == "fused"
        and "kernel_calls" in run.summary
        and not run.kernel_calls
    ]
    if len({(run.path.resolve(), run.label, *run.continued_in) for run in runs}) < len(runs):
        warnings.append("the same run is given more than once")
    return warnings
