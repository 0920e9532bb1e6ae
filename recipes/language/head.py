"""The output layer of the recipes' own language models."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusezoo.ops import linear_cross_entropy
from fusezoo.ops._matmul import fastest_linear


class Head(nn.Linear):
    """Maps features (B, T, C) to logits (B, T, V), or with `targets` (B, T) to the mean loss."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__(width, vocabulary, bias=False)

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        logits = _widened(F.linear(input, self.weight))
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class FusedHead(Head):
    """Its loss never holds all the logits."""

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return _widened(fastest_linear(input, self.weight))
        return linear_cross_entropy(input, self.weight, targets)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
