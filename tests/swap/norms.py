"""Norm classes of the kind that users write, and look-alikes that must not be swapped."""

import random

import torch
from torch import nn
from torch.nn import functional

WIDTH = 16


class Scaled(nn.Module):
    """An RMS norm with none of the usual names."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.g = nn.Parameter(torch.randn(width))
        self.tiny = 1e-3

    def normed(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.tiny).sqrt()

    def forward(self, x):
        return self.normed(x) * self.g


class ShiftedRMSNorm(Scaled):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.shift + self.normed(x) * (1 + self.g)


class WeightlessNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 3e-7)


class FunctionalLayerNorm(nn.Module):
    """As in nanoGPT."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))
        self.bias = None

    def forward(self, input):
        return functional.layer_norm(input, self.weight.shape, self.weight, self.bias, 1e-5)


class TorchNorm(nn.LayerNorm):
    """Inherits its forward."""

    def __init__(self):
        super().__init__(WIDTH)


class SwitchedLayerNorm(TorchNorm):
    """As in timm's ViT: its own forward, with the same result."""

    fast = False

    def forward(self, x):
        if self.fast:
            raise NotImplementedError
        return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class PlusOneLayerNorm(TorchNorm):
    def forward(self, x):
        return functional.layer_norm(x, self.normalized_shape, self.weight + 1, self.bias, self.eps)


class LayerNorm2d(TorchNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ChannelNorm(Scaled):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * self.g[:, None, None]


class GuessingNorm(Scaled):
    def forward(self, x):
        dim = 1 if x.dim() == 4 and x.shape[1] == WIDTH else -1
        return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + 1e-6) * self.g


class RankNorm(Scaled):
    def forward(self, x):
        dim = 1 if x.dim() == 4 else -1
        return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + 1e-6) * self.g


class LayerNormAct(TorchNorm):
    def forward(self, x):
        return functional.gelu(super().forward(x))


class ClampedNorm(Scaled):
    def forward(self, x):
        return super().forward(x).clamp(-1e4, 1e4)


class UnbiasedNorm(Scaled):
    def __init__(self):
        super().__init__(8192)

    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * self.g


class EpsOutsideNorm(Scaled):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-8) * self.g


class DtypeEpsNorm(Scaled):
    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps)


class DetachedNorm(Scaled):
    def forward(self, x):
        return x * torch.rsqrt(x.data.square().mean(-1, keepdim=True) + 1e-6) * self.g


class NoisyNorm(Scaled):
    def forward(self, x):
        return functional.dropout(super().forward(x), 1e-9, self.training)


class SometimesNorm(Scaled):
    def forward(self, x):
        return x if random.random() < 1e-9 else super().forward(x)


class EvalOnlyNorm(Scaled):
    def forward(self, x):
        return super().forward(x) * (1.01 if self.training else 1.0)


class RecordingNorm(Scaled):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x)
        return super().forward(x)


class GatedNorm(Scaled):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class AlwaysOnDropout(nn.Dropout):
    def forward(self, x):
        return functional.dropout(x, self.p, training=True)


GENUINE = [
    Scaled,
    ShiftedRMSNorm,
    WeightlessNorm,
    FunctionalLayerNorm,
    TorchNorm,
    SwitchedLayerNorm,
    PlusOneLayerNorm,
]
LOOK_ALIKES = {
    LayerNorm2d: "channels-first",
    ChannelNorm: "calls getitem",
    GuessingNorm: "depends on its input's shape",
    RankNorm: "differs from rms_norm on input of shape",
    LayerNormAct: "not that of",
    ClampedNorm: "calls clamp",
    UnbiasedNorm: "not that of",
    EpsOutsideNorm: "differs from rms_norm",
    DtypeEpsNorm: "in torch.float64",
    DetachedNorm: "gradients differ",
    NoisyNorm: "calls dropout",
    SometimesNorm: "side effects",
    EvalOnlyNorm: "not that of|differs",
    RecordingNorm: "side effects",
    GatedNorm: "exactly one input",
    AlwaysOnDropout: "own forward",
}
