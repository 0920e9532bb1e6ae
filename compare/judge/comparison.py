"""Decides whether one run agrees with its baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fusezoo.compare.judge import pairing
from fusezoo.compare.judge.faults import (
    blank_losses,
    empty_cells,
    faults_of,
    hidden_nan,
    unequal_lengths,
)
from fusezoo.compare.judge.gaps import (
    Gaps,
    first_parting,
    gap_in_overall_means,
    measure_gaps,
    shared_losses,
)
from fusezoo.compare.judge.noise import loss_scale, noise_of
from fusezoo.compare.judge.seed_band import FEWEST_SEEDS, SeedBand, final_values, seed_band
from fusezoo.compare.readers import columns
from fusezoo.compare.readers.runs import Run

Verdict = Literal["agree", "undecidable", "disagree"]
Doubt = Literal["columns", "points", "mean", "hidden NaN", "unpaired"]

_PARAMETERS_NAMED = 3
_FEWEST_POINTS = 5
_STANDARD_ERRORS = 4
# Two variational optimisations do not end at quite the same wavefunction.
_ENERGY_SHARE = 1e-3


@dataclass
class Comparison:
    baseline: Run
    run: Run
    gaps: list[Gaps]
    """Of each loss that they share, the main one first."""
    unpaired_by: dict[str, str] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    disagrees: bool = False
    doubt: Doubt | None = None
    held_to_rounding: bool = False
    diverging: Gaps | None = None
    first_diverging_step: int | None = None
    gradient_step: int | None = None
    gradients: list[pairing.TensorDifference] = field(default_factory=list)
    band: SeedBand | None = None
    likely_cause: str | None = None
    next_command: str | None = None

    @property
    def paired(self) -> bool:
        return not self.unpaired_by

    @property
    def verdict(self) -> Verdict:
        return "disagree" if self.disagrees else "undecidable" if self.doubt else "agree"

    @property
    def max_difference(self) -> float | None:
        return self.gaps[0].largest if self.gaps else None

    def conclude(self, agree: bool, finding: str) -> None:
        """One disagreement outweighs any number of agreements."""
        self.disagrees |= not agree
        self.findings.append(finding)

    def withhold(self, doubt: Doubt, finding: str) -> None:
        self.doubt = self.doubt or doubt
        self.findings.append(finding)


def pair_up(baseline: Run, run: Run, tolerance: float | None) -> Comparison:
    """The differences between two runs and whether they are paired, with no verdict yet."""
    result = Comparison(baseline, run, measure_gaps(baseline, run, tolerance))
    a, b = baseline.evidence, run.evidence
    reasons = pairing.why_unpaired(a, b, noise_of(baseline, run)) if a and b else {}
    grounds = "same initial weights, batches and masks"
    if not (reasons or (a and b and a.weights and b.weights)):
        reasons = _why_presumed_unpaired(result)
        grounds = "presumed from the first loss, as pairing was not recorded"
    result.unpaired_by = reasons
    because = "; ".join(reasons.values())
    result.findings.append(f"not paired: {because}" if reasons else f"paired: {grounds}")
    return result


def _why_presumed_unpaired(result: Comparison) -> dict[str, str]:
    if not result.gaps:
        return {"steps": "they log no loss at the same step"}
    main = result.gaps[0]
    # Of equals, such as a GAN's two losses, any that starts alike is proof enough.
    equals = [gaps for gaps in result.gaps if columns.split_of(gaps.metric) == "train"]
    if columns.meaning(main.metric)[1] == "loss" or not equals:
        equals = [main]
    equals = [g for g in equals if result.run.losses[g.metric].values[0] != 0] or equals
    starts = [(*gaps.at(step := gaps.differences.first_step), step) for gaps in equals]
    seeds = {run.config["seed"] for run in (result.baseline, result.run) if "seed" in run.config}
    # Any two seeds of a language model start within bfloat16's noise of each other.
    if len(seeds) > 1 and not any(size <= min(allowed, 1e-6) for size, allowed, _ in starts):
        return {"weights": "the seeds differ"}
    if any(size <= allowed for size, allowed, _ in starts):
        return {}
    size, _, step = starts[0]
    return {"start": f"the losses already differ at step {step}, by {size:.1e}"}


def judge(result: Comparison, seeds: Sequence[Run], judged: Run, allow_bursts: bool) -> None:
    """Gives the verdict. Without pairing, `judged` is held against the band over `seeds`."""
    baseline, run = result.baseline, result.run
    faults = [*faults_of(baseline), *faults_of(run), *unequal_lengths(baseline, run)]
    for fault in [*faults, *_lost_values(baseline, run)]:
        result.conclude(False, fault)
    blanks = [*blank_losses(baseline, run), *blank_losses(run, baseline)]
    for sign in filter(None, [hidden_nan(baseline), hidden_nan(run), *blanks]):
        result.withhold("hidden NaN", sign)
    if _judge_energy(result):
        return
    if not shared_losses(baseline, run):
        result.withhold("columns", "they have no loss in common")
    elif not result.paired and len(seeds) >= FEWEST_SEEDS and not faults:
        _judge_by_seeds(result, seeds, judged)
    elif shortfall := _too_few_points(result):
        result.withhold("points", shortfall)
        if result.paired:
            _judge_gradients(result, last_step=math.inf)
    elif result.paired:
        bursts = allow_bursts and noise_of(baseline, run).bursts
        _judge_gradients(result, last_step=_judge_curves(result, bursts))
    elif not faults:
        _judge_by_seeds(result, seeds, judged)


def _lost_values(a: Run, b: Run) -> list[str]:
    lost = []
    for name_a, name_b in shared_losses(a, b).items():
        for run, name, other in [(a, name_a, b.losses[name_b]), (b, name_b, a.losses[name_a])]:
            if due := other.at(empty_cells(run, name)):
                lost.append(
                    f"{run.name}: {name} is empty at step {due.first_step}, where the other run "
                    "has a value; a NaN may be written so"
                )
    return lost


def _too_few_points(result: Comparison) -> str | None:
    if not result.gaps:
        return "no step is logged in both"
    main = result.gaps[0]
    common, both = main.differences, (result.baseline, result.run)
    is_all = len(common) == len(result.run.loss) == len(result.baseline.loss)
    if len(common) < (2 if is_all else _FEWEST_POINTS):
        points = f"{len(common)} point{'s' * (len(common) > 1)}"
        return f"they have only {points} of {main.metric} in common, too few for a verdict"
    end = min(run.last_step for run in both)
    if common.last_step < end - max(end / 10, common.interval) and not main.too_wide.size:
        return f"no step after {common.last_step} is logged in both"
    return None


def _judge_curves(result: Comparison, allow_bursts: bool) -> float:
    """Returns the step at which the curves part, by a fault or by chaos, or else infinity."""
    result.held_to_rounding = True
    main = result.gaps[0]
    partings = [(first_parting(gaps, main, allow_bursts), gaps) for gaps in result.gaps]
    parted = sorted(((s, gaps) for s, gaps in partings if s is not None), key=lambda p: p[0])
    for step, gaps in parted:
        size, allowed = gaps.at(step)
        if not math.isfinite(size):  # Already named as a fault.
            result.disagrees = True
            continue
        result.conclude(
            False,
            f"{gaps.metric} first diverges at step {step}: it differs by {size:.1e}, "
            f"where {allowed:.1e} is allowed",
        )
    if parted:
        result.first_diverging_step, result.diverging = parted[0]
        return parted[0][0]
    for gaps in result.gaps:
        steps = f"{len(gaps.differences):,} step{'s' * (len(gaps.differences) > 1)}"
        result.findings.append(
            f"{gaps.metric} stays within rounding noise: it differs by at most "
            f"{gaps.largest:.1e} over {steps}"
        )
    if gap := gap_in_overall_means(result.baseline, result.run, main):
        result.withhold("mean", f"but the Trainer's mean loss of all steps differs by {gap:.1e}")
    unchecked = {*result.baseline.losses} - {gaps.baseline_metric for gaps in result.gaps}
    unchecked |= {*result.run.losses} - {gaps.metric for gaps in result.gaps}
    if unchecked:
        result.findings.append(f"not compared, as no step has it in both: {_listed(unchecked)}")
    if (brief := np.unique(np.concatenate([gaps.too_wide for gaps in result.gaps]))).size:
        result.findings.append(
            f"{len(brief)} points from step {brief[0]} to {brief[-1]} are outside the allowed "
            "band, in bursts that die down as 16-bit rounding does"
        )
    sizes = np.abs(main.differences.values)
    if not (chaos := main.differences.where((main.strict < sizes) & (sizes <= main.allowed))):
        return math.inf
    result.findings.append(
        f"from step {chaos.first_step} it exceeds {main.strict:.1e}, growing both ways as "
        "rounding does"
    )
    return chaos.first_step - 1


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names))


def _judge_gradients(result: Comparison, last_step: float) -> None:
    """Looks no further than `last_step`: once the curves have parted, every gradient differs."""
    a, b = result.baseline.evidence, result.run.evidence
    noise = noise_of(result.baseline, result.run)
    if not a or not b or not (steps := pairing.comparable_gradient_steps(a, b, noise)):
        result.findings.append("gradients were not recorded, so only the loss is checked")
        return
    steps = [step for step in steps if step <= last_step + result.baseline.counts_from_zero]
    for step in steps:
        found = pairing.gradient_differences(a, b, step, noise)
        if not found:
            continue
        result.gradient_step, result.gradients = step, found
        for worst in found[:_PARAMETERS_NAMED]:
            result.conclude(
                False,
                f"the gradient of {worst.parameter} differs at step {step} "
                f"(norm {worst.norm:.4g} against {worst.baseline_norm:.4g})",
            )
        if len(found) > _PARAMETERS_NAMED:
            result.findings.append(f"so do those of {len(found) - _PARAMETERS_NAMED} more")
        if factor := pairing.common_factor(found):
            result.findings.append(
                f"all by a factor of {factor:.3g}: look for a loss scale that was not undone, or "
                "for a sum in place of a mean"
            )
        return
    if steps:
        listed = ", ".join(map(str, steps))
        result.findings.append(f"every gradient matches at step{'s' * (len(steps) > 1)} {listed}")


def _judge_energy(result: Comparison) -> bool:
    """A Monte Carlo run draws samples from its own model, so one rounding can unpair it."""
    figures = [
        run.figure(key)
        for run in (result.baseline, result.run)
        for key in ("energy", "energy_error")
    ]
    if None in figures:
        return False
    baseline, baseline_error, energy, error = (figure or 0.0 for figure in figures)
    allowed = max(
        _STANDARD_ERRORS * math.hypot(baseline_error, error), _ENERGY_SHARE * abs(baseline)
    )
    gap = abs(energy - baseline)
    result.conclude(
        gap <= allowed,
        f"the final energies differ by {gap:.1e}, where {allowed:.1e} is allowed",
    )
    if result.paired and result.gaps:
        parting = first_parting(result.gaps[0], result.gaps[0], allow_bursts=False)
        if parting is not None:
            result.findings.append(f"the samples part at step {parting}")
        _judge_gradients(result, last_step=math.inf if parting is None else parting - 1)
    return True


def _judge_by_seeds(result: Comparison, seeds: Sequence[Run], judged: Run) -> None:
    seeds = [s for s in seeds if not (faults_of(s) or hidden_nan(s) or unequal_lengths(s, judged))]
    if len(seeds) < FEWEST_SEEDS:
        finding = f"judging unpaired runs takes {FEWEST_SEEDS} or more seeds of one of them"
        result.withhold("unpaired", finding)
        return
    if min(len(run.loss) for run in (judged, *seeds)) < 2:
        result.withhold("points", f"one point of {judged.metric} is too few for a verdict")
        return
    names = [shared_losses(judged, seed) for seed in seeds]
    bands = []
    for name, curve in judged.losses.items():
        if not all(name in shared for shared in names):
            continue
        curves = [seed.losses[shared[name]] for seed, shared in zip(seeds, names, strict=True)]
        if final := final_values(name, [*curves, curve], columns.split_of(name) == "train"):
            rounding = noise_of(judged, *seeds).loss * loss_scale(curve)
            bands.append(seed_band(*final, judged.name, rounding))
    if not bands:
        result.withhold("points", "no step is logged in all the seeds")
        return
    for band in bands:
        result.conclude(
            band.holds,
            f"{judged.name}: {band.statistic} is {band.value:.4g}, "
            f"{'in' if band.holds else 'out'}side the band over {len(seeds)} seeds, "
            f"{band.low:.4g} to {band.high:.4g}",
        )
    # The one that is shown: any that fails, or else the validation loss's.
    result.band = min(
        bands, key=lambda b: (b.holds, not b.statistic.startswith(f"{judged.val_metric} "))
    )
    result.findings.append("gradients can only be checked between paired runs")
