"""The energy of the wavefunction at its walkers, and the loss that lowers it."""

from torch import Tensor, nn

from fusezoo.recipes.fermions.trap import Trap

# In the gradient, and never in a reported energy, outliers are cut to this many mean deviations.
_OUTLIER_LIMIT = 5


def local_energies(model: nn.Module, trap: Trap, positions: Tensor) -> Tensor:
    # Only the positions are differentiated here. And `forward` bypasses torch.compile, which has
    # no second derivatives.
    model.requires_grad_(False)
    try:
        return trap.local_energy(model.forward, positions)
    finally:
        model.requires_grad_(True)


def surrogate_loss(log_amplitudes: Tensor, energies: Tensor) -> Tensor:
    """Its value means nothing, but its gradient estimates that of the mean energy."""
    deviations = energies - energies.median()
    limit = _OUTLIER_LIMIT * deviations.abs().mean()
    deviations = deviations.clamp(-limit, limit)
    return 2 * ((deviations - deviations.mean()) * log_amplitudes).mean()
