"""Lowers the energy of the wavefunction by variational Monte Carlo."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.recipes.building import Factory
from fusezoo.recipes.errors import RecipeError, require
from fusezoo.recipes.fermions.model import build
from fusezoo.recipes.fermions.objective import local_energies, surrogate_loss
from fusezoo.recipes.fermions.plot import plot_energy
from fusezoo.recipes.fermions.sampling import (
    Moves,
    SamplerSettings,
    draw_moves,
    mean_and_error,
    metropolis,
    step_size_for,
)
from fusezoo.recipes.fermions.trap import Trap
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.history import read_history
from fusezoo.recipes.settings import Config, read_section


class Fermions(Recipe):
    sections = ("task", "model", "sampler")
    resumable = ("sampler.moves", "sampler.burn_in", "sampler.measurements")
    throughput_unit = "walkers/s"

    walkers: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.trap = read_section(Trap, config, "task")
        self._sampler = read_section(SamplerSettings, config, "sampler")
        precision = self.trainer_settings.precision
        expected = "32-true or 64-true, since the kinetic energy is lost in 16 bits"
        require(precision in ("32-true", "64-true"), "trainer.precision", precision, expected)
        if self.trainer_settings.strategy == "fsdp":
            raise RecipeError("trainer=fsdp cannot take second derivatives; use trainer=ddp")

        particles = self.trap.particles
        model = Factory("model", config.get("model"), nn.Module, f"{build.__module__}.build")
        self.model = model(particles=particles, fused=self.run_settings.layers == "fused")
        self.items_per_step = self._sampler.walkers
        spread = torch.linspace(-1, 1, particles) * (particles - 1) ** 0.5
        self.register_buffer("walkers", spread + 0.2 * torch.randn(self.items_per_step, particles))

    def check_split(self, parts: int) -> None:
        if self._sampler.walkers % parts or self._sampler.walkers < 2 * parts:
            raise RecipeError(
                f"sampler.walkers={self._sampler.walkers} must split into {parts} equal parts of 2 "
                "or more, one for each process and each of trainer.accumulate_grad_batches"
            )

    def make_batch(self, step: int, part: int, parts: int) -> Moves:
        """The step's random numbers, which unlike the walkers do not depend on the weights."""
        count = self._sampler.burn_in if step == 1 else self._sampler.moves
        return draw_moves(self.walkers.chunk(parts)[part], count)

    def training_step(self, batch: Moves, batch_idx: int) -> Tensor:
        positions = self._move_walkers(batch, batch_idx % self.trainer.accumulate_grad_batches)
        energies = local_energies(self.model, self.trap, positions)
        self.record(train_loss=energies.mean(), energy=energies.mean(), variance=energies.var())
        return surrogate_loss(self.model(positions), energies)

    def conclude(self, run_dir: Path) -> dict[str, Any]:
        torch.manual_seed(self.derive_seed("measurement", self.global_rank))
        sampler, energies = self._sampler, []
        positions = self.walkers.chunk(self.trainer.world_size)[self.global_rank]
        step_size = step_size_for(self.walkers)  # One for all, so that the walkers are independent.
        for count in [sampler.burn_in] + [sampler.moves] * (sampler.measurements - 1):
            positions, _ = metropolis(
                self.model, positions, draw_moves(positions, count), step_size
            )
            energies.append(local_energies(self.model, self.trap, positions))
        energy, error = mean_and_error(self._from_all_processes(torch.stack(energies, 1)))

        exact = self.trap.exact_energy
        if self.trainer.is_global_zero:
            rows = read_history(RunFolder(str(run_dir)).metrics, self.global_step)
            plot_energy(run_dir / "energy.png", rows, self.trap, energy, error)
            print(
                f"energy {energy:.5f} +- {error:.5f}, exact {exact:.5f} ({energy / exact - 1:+.3%})"
            )
        return {"energy": energy, "energy_error": error, "exact_energy": exact}

    def _move_walkers(self, moves: Moves, micro_batch: int) -> Tensor:
        shares = self.walkers.chunk(self.trainer.accumulate_grad_batches)[micro_batch]
        own = shares.chunk(self.trainer.world_size)[self.global_rank]
        positions, acceptance = metropolis(self.model, own, moves, step_size_for(own))
        # Every process keeps all the walkers, so that the first one's checkpoint is complete.
        shares.copy_(self._from_all_processes(positions))
        self.record(acceptance=acceptance)
        return positions

    def _from_all_processes(self, value: Tensor) -> Tensor:
        """`value` of each process, joined along its first dimension."""
        if self.trainer.world_size == 1:
            return value
        parts = [torch.empty_like(value) for _ in range(self.trainer.world_size)]
        torch.distributed.all_gather(parts, value)
        return torch.cat(parts)
