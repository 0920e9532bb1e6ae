"""The fermions recipe: its physics against closed forms, and short runs of the real command."""

import math

import pytest
import torch
from torch.func import hessian, jacrev, vmap
from torch.testing import assert_close

from fusezoo.recipes.fermions.model import Wavefunction, WavefunctionSettings
from fusezoo.recipes.fermions.sampling import draw_moves, mean_and_error, metropolis
from fusezoo.recipes.fermions.trap import Trap
from tests.recipes.running import Run, command, failure, resume

TINY = (
    "experiment=fermions",
    "task.particles=3",
    "model.width=8",
    "sampler.walkers=16",
    "sampler.moves=2",
    "sampler.burn_in=10",
    "sampler.measurements=3",
    "trainer.max_steps=6",
    "trainer.accelerator=cpu",
    "trainer.enable_progress_bar=false",
)


def train(run_dir, *overrides):
    command(*TINY, f"run_dir={run_dir}", *overrides)
    return Run(run_dir)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return train(tmp_path_factory.mktemp("tiny"))


def ground_state(trap):
    """log|psi|: the centre of mass feels the trap alone, the rest a stiffer one."""
    n, stiffness = trap.particles, math.sqrt(1 + trap.particles * trap.coupling)

    def log_amplitude(x):
        i, j = torch.triu_indices(n, n, 1)
        centre = x.mean(-1, keepdim=True)
        exponent = centre.square() + stiffness * (x - centre).square()
        return (x[:, i] - x[:, j]).abs().log().sum(-1) - exponent.sum(-1) / 2

    return log_amplitude


def random_model(fused, determinants):
    torch.manual_seed(1)
    model = Wavefunction(WavefunctionSettings(2, 2, 8, determinants), 3, fused).double()
    torch.nn.init.normal_(model.head.projection.weight, std=0.2)
    return model


@pytest.mark.parametrize(("particles", "coupling"), [(1, 0.25), (2, -0.3), (4, 0.25), (6, 3.0)])
def test_ground_state_has_the_exact_energy_everywhere(particles, coupling):
    trap, positions = Trap(particles, coupling), torch.randn(8, particles, dtype=torch.float64)
    energies = trap.local_energy(ground_state(trap), positions)
    assert_close(energies, torch.full_like(energies, trap.exact_energy))


def test_sampler_obeys_the_virial_theorem():
    trap, start = Trap(3, 0.5), torch.randn(8000, 3)
    positions, accepted = metropolis(
        ground_state(trap), start, draw_moves(start, 150), torch.tensor(0.5)
    )
    potential, error = mean_and_error(trap.potential(positions)[:, None])
    assert abs(potential - trap.exact_energy / 2) < 4 * error < 0.1
    assert 0.2 < accepted < 0.8


def test_error_bar_is_honest_for_correlated_samples():
    random_walks = torch.randn(400, 64, 30).cumsum(-1)
    scores = torch.tensor([mean / error for mean, error in map(mean_and_error, random_walks)])
    assert 0.9 < scores.std() < 1.15


@pytest.mark.parametrize("determinants", [1, 3])
def test_fused_and_stock_give_one_local_energy(determinants):
    fused, stock = (random_model(flag, determinants) for flag in (True, False))
    trap, positions = Trap(3, 0.25), torch.randn(5, 3, dtype=torch.float64)
    assert_close(fused(positions[:, [1, 0, 2]]), stock(positions))

    def alone(x):
        return fused(x[None])[0]

    laplacian = vmap(hessian(alone))(positions).diagonal(0, 1, 2).sum(-1)
    kinetic = -(laplacian + vmap(jacrev(alone))(positions).square().sum(-1)) / 2
    for model in (fused, stock):
        assert_close(trap.local_energy(model, positions), kinetic + trap.potential(positions))


def test_run_reaches_the_exact_energy(tmp_path):
    command(
        "experiment=fermions",
        "task.particles=2",
        "trainer.max_steps=200",
        "sampler.measurements=40",
        "trainer.accelerator=cpu",
        f"run_dir={tmp_path}",
    )
    summary = Run(tmp_path).summary
    assert summary["exact_energy"] == pytest.approx(0.5 + 1.5 * math.sqrt(1.5))
    excess = summary["energy"] - summary["exact_energy"]
    assert -4 * summary["energy_error"] < excess < 1e-3 * summary["exact_energy"]
    assert (tmp_path / "energy.png").read_bytes().startswith(b"\x89PNG")


def test_stock_follows_fused_without_a_kernel(tiny, tmp_path):
    stock = train(tmp_path, "layers=stock", "optim=sgd")
    assert stock.column("energy") == pytest.approx(tiny.column("energy"), rel=1e-4)
    assert stock.summary["kernel_calls"] == {}
    ran = " ".join(tiny.summary["kernel_calls"])
    assert all(name in ran for name in ("det_forward", "det_backward", "norm_backward"))


def test_resumed_run_has_the_same_bits(tmp_path):
    constant_rate = "schedule.final_fraction=1"
    whole = train(tmp_path / "whole", constant_rate)
    train(tmp_path / "cut", constant_rate, "trainer.max_steps=3")
    resumed = resume(tmp_path / "cut", "trainer.max_steps=6")
    assert resumed.column("energy") == whole.column("energy")
    assert resumed.summary["energy"] == whole.summary["energy"]


def test_two_processes_follow_two_accumulated_parts(tmp_path):
    accumulated = train(tmp_path / "parts", "trainer.accumulate_grad_batches=2")
    distributed = train(tmp_path / "ddp", "trainer=ddp")
    assert distributed.summary["processes"] == 2
    assert distributed.column("energy") == pytest.approx(accumulated.column("energy"), rel=1e-4)
    assert_close(*(run.checkpoint["state_dict"]["walkers"] for run in (distributed, accumulated)))


def test_float64(tmp_path):
    run = train(tmp_path, "trainer.precision=64-true", "model.determinants=2")
    assert run.checkpoint["state_dict"]["walkers"].dtype == torch.float64
    assert math.isfinite(run.summary["energy"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.particles=0", "task.particles must be at least 1"),
        ("task.coupling=-0.5", "task.coupling must be finite and above -0.333333"),
        ("model.heads=3", "model.width must be a multiple of model.heads=3"),
        ("sampler.walkers=1", "sampler.walkers must be at least 2"),
        ("trainer.accumulate_grad_batches=3", "sampler.walkers=16 must split into 3"),
        ("trainer.precision=bf16-mixed", "trainer.precision must be 32-true or 64-true"),
        ("trainer=fsdp", "use trainer=ddp"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(capsys, tmp_path, override, message):
    assert message in failure(capsys, train, tmp_path / "run", override)
    assert not (tmp_path / "run").exists()
