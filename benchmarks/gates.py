"""swiglu, and geglu in both forms, against torch's activation and product."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.case import Case, RowOp
from fusezoo.ops import geglu, swiglu


def _op(name: str, ours: Any, activation: Any) -> RowOp:
    targets = {torch.float32: 1.1, torch.bfloat16: 1.4}
    return RowOp(name, ours, lambda gate, up: activation(gate) * up, targets, 2, 0, passes=8)


OPS = (
    _op("swiglu", swiglu, functional.silu),
    _op("geglu", geglu, functional.gelu),
    _op(
        "geglu tanh",
        partial(geglu, approximate="tanh"),
        partial(functional.gelu, approximate="tanh"),
    ),
)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for op in OPS:
        yield from op.cases(device, quick)
