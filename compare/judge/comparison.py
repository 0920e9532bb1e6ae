"""Decides whether one run agrees with its baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.judge import pairing
from fusezoo.compare.judge.faults import faults_of, unequal_lengths
from fusezoo.compare.judge.gaps import first_parting, measure_gaps
from fusezoo.compare.judge.noise import allowed_differences, loss_scale, noise_of
from fusezoo.compare.judge.seed_band import FEWEST_SEEDS, SeedBand, seed_band
from fusezoo.compare.readers.metrics_csv import Curve
from fusezoo.compare.readers.runs import Run

Verdict = Literal["agree", "undecidable", "disagree"]

_PARAMETERS_NAMED = 3
_STANDARD_ERRORS = 4
# Two variational optimisations do not end at quite the same wavefunction.
_ENERGY_SHARE = 1e-3


@dataclass
class Comparison:
    baseline: Run
    run: Run
    paired: bool = False
    verdict: Verdict = "undecidable"
    findings: list[str] = field(default_factory=list)
    differences: Curve = field(default_factory=dict)
    tolerances: Curve = field(default_factory=dict)
    allows_bursts: bool = False
    first_diverging_step: int | None = None
    gradient_step: int | None = None
    gradients: list[pairing.TensorDifference] = field(default_factory=list)
    band: SeedBand | None = None

    @property
    def max_difference(self) -> float | None:
        sizes = [abs(difference) for difference in self.differences.values()]
        return max(sizes, key=lambda size: (math.isnan(size), size), default=None)

    def conclude(self, agree: bool, finding: str) -> None:
        """One disagreement outweighs any number of agreements."""
        self.verdict = "agree" if agree and self.verdict != "disagree" else "disagree"
        self.findings.append(finding)


def pair_up(baseline: Run, run: Run, tolerance: float | None) -> Comparison:
    """The differences between two runs and whether they are paired, with no verdict yet."""
    result = Comparison(baseline, run)
    result.differences = _subtract(run.loss, baseline.loss)
    noise = noise_of(baseline, run)
    result.allows_bursts = noise.bursts and tolerance is None
    steps = sorted({*result.differences, *baseline.val_loss})
    if tolerance is None:
        scale = loss_scale(baseline)
        result.tolerances = allowed_differences(result.differences, steps, noise, scale)
    else:
        result.tolerances = dict.fromkeys(steps, tolerance)

    if baseline.evidence and baseline.evidence.weights and run.evidence and run.evidence.weights:
        reasons = pairing.why_unpaired(baseline.evidence, run.evidence, noise)
        grounds = "same initial weights, batches and masks"
    elif result.differences:
        step, difference = next(iter(result.differences.items()))
        starts_alike = abs(difference) <= result.tolerances[step]
        reason = f"the losses already differ at step {step}, by {abs(difference):.1e}"
        reasons = [] if starts_alike else [f"{reason} (if that is rounding, give --tolerance)"]
        grounds = "presumed from the first loss, as pairing was not recorded"
    else:
        reasons, grounds = ["no step is logged in both"], ""
    result.paired = not reasons
    result.findings.append(f"not paired: {'; '.join(reasons)}" if reasons else f"paired: {grounds}")
    return result


def judge(result: Comparison, seeds: Sequence[Run], judged: Run) -> None:
    """Gives the verdict. Without pairing, `judged` is held against the band over `seeds`."""
    baseline, run = result.baseline, result.run
    faults = [*faults_of(baseline), *faults_of(run), *unequal_lengths(baseline, run)]
    for fault in faults:
        result.conclude(False, fault)
    if _judge_energy(result):
        return
    if result.paired:
        _judge_gradients(result, last_step=_judge_curves(result))
    elif not faults:
        _judge_by_seeds(result, seeds, judged)


def _subtract(a: Curve, b: Curve) -> Curve:
    return {step: value - b[step] for step, value in a.items() if step in b}


def _judge_curves(result: Comparison) -> float:
    """Returns the step at which the curves part, by a fault or by chaos, or else infinity."""
    baseline, run = result.baseline, result.run
    if not result.differences:
        raise UnusableInput(f"{baseline.name} and {run.name} log {run.metric} at no common step")
    curves = {
        run.metric: result.differences,
        "val_loss": _subtract(run.val_loss, baseline.val_loss),
    }
    gaps = measure_gaps(curves, result.tolerances)
    parting = first_parting(gaps, result.allows_bursts)
    if parting is not None:
        result.first_diverging_step = parting.step
        result.conclude(
            False,
            f"{parting.metric} first diverges at step {parting.step}: it differs by "
            f"{parting.size:.1e}, where {parting.allowed:.1e} is allowed",
        )
        return parting.step
    result.conclude(
        True,
        f"{run.metric} stays within rounding noise: it differs by at most "
        f"{result.max_difference:.1e} over {len(result.differences)} steps",
    )
    if brief := [gap.step for gap in gaps if gap.too_wide]:
        result.findings.append(
            f"{len(brief)} points from step {brief[0]} to {brief[-1]} are outside the allowed "
            "band, in bursts that die down as 16-bit rounding does"
        )
    strict = min(result.tolerances.values())
    chaos = next((gap.step for gap in gaps if strict < gap.size <= gap.allowed), None)
    if chaos is None:
        return math.inf
    result.findings.append(
        f"from step {chaos} it exceeds {strict:.1e}, growing both ways as rounding does"
    )
    return chaos - 1


def _judge_gradients(result: Comparison, last_step: float) -> None:
    """Looks no further than `last_step`: once the curves have parted, every gradient differs."""
    a, b = result.baseline.evidence, result.run.evidence
    noise = noise_of(result.baseline, result.run)
    if not a or not b or not (steps := pairing.comparable_gradient_steps(a, b, noise)):
        result.findings.append("gradients were not recorded, so only the loss is checked")
        return
    steps = [step for step in steps if step <= last_step]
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
    if result.paired:
        gaps = measure_gaps({"energy": result.differences}, result.tolerances)
        parting = next((gap.step for gap in gaps if gap.too_wide), None)
        if parting is not None:
            result.findings.append(f"the samples part at step {parting}")
        _judge_gradients(result, last_step=math.inf if parting is None else parting - 1)
    result.tolerances = {}
    return True


def _judge_by_seeds(result: Comparison, seeds: Sequence[Run], judged: Run) -> None:
    seeds = [seed for seed in seeds if not faults_of(seed) and not unequal_lengths(seed, judged)]
    if len(seeds) < FEWEST_SEEDS:
        result.findings.append(
            f"judging unpaired runs takes {FEWEST_SEEDS} or more seeds of one of them"
        )
        return
    rounding = noise_of(judged, *seeds).loss * loss_scale(judged)
    band = result.band = seed_band(seeds, judged, rounding)
    inside = band.low <= band.value <= band.high
    result.conclude(
        inside,
        f"{judged.name}: {band.statistic} is {band.value:.4g}, {'in' if inside else 'out'}side the "
        f"band over {len(seeds)} seeds, {band.low:.4g} to {band.high:.4g}",
    )
    result.findings.append("gradients can only be checked between paired runs")
