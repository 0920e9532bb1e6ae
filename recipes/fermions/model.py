"""A transformer over the particles, whose determinant head makes it antisymmetric."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusezoo.layers import FusedLayerNorm, SlogDetHead
from fusezoo.recipes.errors import require
from fusezoo.recipes.linear import FastLinear
from fusezoo.recipes.settings import read_section, require_counts


@dataclass
class WavefunctionSettings:
    depth: int
    heads: int
    width: int
    determinants: int

    def __post_init__(self) -> None:
        require_counts(self, "model", "depth", "heads", "width", "determinants")
        expected = f"a multiple of model.heads={self.heads}"
        require(self.width % self.heads == 0, "model.width", self.width, expected)


class StockHead(nn.Module):
    """SlogDetHead as one would write it with torch alone, with the same parameters."""

    def __init__(self, in_features: int, n: int, k: int) -> None:
        super().__init__()
        self.projection = nn.Linear(in_features, k * n)

    def forward(self, features: Tensor, envelope: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.projection(features).unflatten(-1, (-1, features.shape[-2]))
        signs, logs = torch.linalg.slogdet(rows.transpose(-2, -3) * envelope)
        if logs.shape[-1] == 1:
            return signs.squeeze(-1), logs.squeeze(-1)
        largest = logs.detach().amax(-1, keepdim=True)
        total = (signs.detach() * (logs - largest).exp()).sum(-1)
        return total.sign(), total.abs().log() + largest.squeeze(-1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        norm, linear = (FusedLayerNorm, FastLinear) if fused else (nn.LayerNorm, nn.Linear)
        self.heads = heads
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv, self.attention_out = linear(width, 3 * width), linear(width, width)
        self.mlp_in, self.mlp_out = linear(width, width), linear(width, width)

    def forward(self, x: Tensor) -> Tensor:  # (walkers, particles, width)
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # (walkers, heads, particles, head width)
        # Written out, since torch's fused attention has no second derivative.
        weights = F.softmax(query @ key.mT * query.shape[-1] ** -0.5, dim=-1)
        x = x + self.attention_out((weights @ value).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp_out(torch.tanh(self.mlp_in(self.mlp_norm(x)))))


class Wavefunction(nn.Module):
    """log|psi|, where psi is a sum of determinants of orbitals.

    An orbital is a Gaussian envelope times a factor that sees all the particles. With no position
    encoding, swapping two particles swaps two rows, and so the sign of psi.
    """

    def __init__(self, settings: WavefunctionSettings, particles: int, fused: bool) -> None:
        super().__init__()
        width, k = settings.width, settings.determinants
        self.embedding = nn.Linear(1, width)
        self.blocks = nn.Sequential(
            *(Block(width, settings.heads, fused) for _ in range(settings.depth))
        )
        self.head = (SlogDetHead if fused else StockHead)(width, particles, k)
        # The start is a determinant of Gaussians in a row. That vanishes only where two particles
        # meet, so training has no stray nodes to remove.
        row = (torch.arange(particles) - (particles - 1) / 2) * particles**-0.5
        self.centres = nn.Parameter(row + 0.02 * torch.randn(k, 1, particles))
        self.log_stiffness = nn.Parameter(torch.full((k, 1, particles), 0.25))
        nn.init.zeros_(self.head.projection.weight)
        nn.init.ones_(self.head.projection.bias)
        with torch.no_grad():  # Or the norms would flatten the features of a far particle.
            self.embedding.weight /= 3

    def forward(self, positions: Tensor) -> Tensor:  # (walkers, particles) -> (walkers,)
        features = self.blocks(self.embedding(positions[..., None]))
        offsets = positions[:, None, :, None] - self.centres  # (walkers, k, particle, orbital)
        envelope = (offsets.square() * (-0.5 * self.log_stiffness.exp())).exp()
        log_amplitude: Tensor = self.head(features, envelope)[1]
        return log_amplitude


def build(particles: int, fused: bool, **settings: Any) -> Wavefunction:
    section = read_section(WavefunctionSettings, {"model": settings}, "model")
    return Wavefunction(section, particles, fused)
