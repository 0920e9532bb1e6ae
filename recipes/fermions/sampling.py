"""Metropolis sampling of |psi|^2, and means over its samples."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusezoo.recipes.errors import require
from fusezoo.recipes.fermions.trap import LogAmplitude
from fusezoo.recipes.settings import require_counts


@dataclass
class SamplerSettings:
    walkers: int
    moves: int
    burn_in: int
    measurements: int

    def __post_init__(self) -> None:
        require(self.walkers >= 2, "sampler.walkers", self.walkers, "at least 2")
        require_counts(self, "sampler", "moves", "burn_in", "measurements")


class Moves(NamedTuple):
    """The random numbers for some Metropolis moves."""

    shifts: Tensor  # (walkers, moves, particles), standard normal
    thresholds: Tensor  # (walkers, moves), the logs of uniform numbers


def draw_moves(positions: Tensor, count: int) -> Moves:
    walkers, particles = positions.shape
    shifts = positions.new_empty(walkers, count, particles).normal_()
    return Moves(shifts, positions.new_empty(walkers, count).uniform_().log_())


def step_size_for(positions: Tensor) -> Tensor:
    """A step of which about 45% are accepted: the particles' spacing, shared among them all."""
    size: Tensor = 2.2 * positions.std() / positions.shape[1] ** 1.5
    return size


@torch.no_grad()
def metropolis(
    log_amplitude: LogAmplitude, positions: Tensor, moves: Moves, step_size: Tensor
) -> tuple[Tensor, Tensor]:
    """The positions after `moves`, and the share of them that was accepted."""
    current, accepted = log_amplitude(positions), []
    for shift, threshold in zip(moves.shifts.unbind(1), moves.thresholds.unbind(1), strict=True):
        proposal = positions + step_size * shift
        proposed = log_amplitude(proposal)
        accept = threshold < 2 * (proposed - current)
        positions = torch.where(accept[:, None], proposal, positions)
        current = torch.where(accept, proposed, current)
        accepted.append(accept)
    return positions, torch.stack(accepted).to(positions.dtype).mean()


def mean_and_error(samples: Tensor) -> tuple[float, float]:
    """The mean of `samples` (walkers, time) and its standard error.

    One walker's samples are correlated, but the walkers are independent. So the error comes from
    the spread of the walkers' own means, which holds whatever the correlation time.
    """
    means = samples.cpu().double().mean(1)
    return float(means.mean()), float(means.std()) / math.sqrt(len(means))
