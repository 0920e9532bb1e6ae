"""residual_norm, with both outputs used, against the separate torch ops."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.case import Case, RowOp
from fusezoo.ops import residual_norm


def _op(name: str, p: float, target: float) -> RowOp:
    def stock(x: Tensor, r: Tensor, bias: Tensor, weight: Tensor, shift: Tensor) -> object:
        total = functional.dropout(x + bias, p) + r if p else x + bias + r
        return functional.layer_norm(total, weight.shape, weight, shift), total

    # Without dropout one tensor is the gradient of both terms.
    passes = 9 if p else 8
    ours = partial(residual_norm, p=p)
    return RowOp(name, ours, stock, {torch.float32: target}, 2, 3, passes, outputs=2)


OP = _op("residual_norm", 0.0, 1.4)
WITH_DROPOUT = _op("residual_norm dropout", 0.1, 4.0)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    yield from OP.cases(device, quick)
    yield from WITH_DROPOUT.cases(device, quick)
