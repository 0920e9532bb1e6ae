"""Spinless fermions in a one-dimensional harmonic trap, with a harmonic force between each pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fusezoo.recipes.errors import require

LogAmplitude = Callable[[Tensor], Tensor]
"""log|psi|: positions (walkers, particles) -> (walkers,)."""


@dataclass
class Trap:
    """H = sum_i (p_i^2 + x_i^2) / 2 + coupling * sum_{i<j} (x_i - x_j)^2 / 2."""

    particles: int
    coupling: float

    def __post_init__(self) -> None:
        require(self.particles >= 1, "task.particles", self.particles, "at least 1")
        bound = -1 / self.particles
        expected = f"finite and above {bound:g}, or the trap does not hold the particles"
        require(bound < self.coupling < math.inf, "task.coupling", self.coupling, expected)

    @property
    def exact_energy(self) -> float:
        n = self.particles
        return 0.5 + (n * n - 1) / 2 * math.sqrt(1 + n * self.coupling)

    def potential(self, positions: Tensor) -> Tensor:
        squares = positions.square().sum(-1)
        pair_squares = self.particles * squares - positions.sum(-1).square()
        return (squares + self.coupling * pair_squares) / 2

    def local_energy(self, log_amplitude: LogAmplitude, positions: Tensor) -> Tensor:
        """(H psi) / psi at each walker. It is the same everywhere if psi is an eigenstate."""
        with torch.enable_grad():
            moving = positions.detach().requires_grad_()
            (slope,) = torch.autograd.grad(log_amplitude(moving).sum(), moving, create_graph=True)
            # Walkers do not interact, so one pass gives a second derivative for all of them.
            laplacian = sum(
                torch.autograd.grad(slope[:, i].sum(), moving, retain_graph=True)[0][:, i]
                for i in range(self.particles)
            )
        return self.potential(positions) - (laplacian + slope.detach().square().sum(-1)) / 2
