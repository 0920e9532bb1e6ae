"""Blocks of the kind that users write, under names that say nothing."""

import torch
from torch import nn
from torch.nn import functional

from tests.swap.norms import WIDTH


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.LayerNorm(WIDTH)

    def forward(self, x, skip):
        return self.c(skip + self.b(self.a(x)))


class Mixing(nn.Module):
    """Ends as nanoGPT's attention does."""

    def __init__(self):
        super().__init__()
        self.out, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout()

    def forward(self, x):
        for _ in range(2):
            x = x.cumsum(-2) / x.shape[-2]
        return self.drop(self.out(x))


class Whole(nn.Module):
    """Both kernels, with arithmetic, a setting, a parameter and a method of its own between."""

    def __init__(self):
        super().__init__()
        self.mix = Mixing()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(24, WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.scale, self.extra = 0.5, None

    def expand(self, x):
        left, right = functional.gelu(self.up(x)).chunk(2, dim=-1)
        return left * right[..., :] if self.scale > 0.1 else -left

    def forward(self, x, mask=None, *, shift=0):
        x = x + self.mix(self.first(x))
        y = self.down(self.expand(self.second(x)))
        if mask is not None:
            y = y * mask
        if self.extra is not None:
            y = self.extra(y)
        y *= self.scale / 2
        return {"sum": x + self.gain * y - shift, "parts": torch.cat([x, y])}
