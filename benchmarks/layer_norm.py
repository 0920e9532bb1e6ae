"""layer_norm against torch's, and the cost of a call too small for the kernel to matter."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from benchmarks.case import Case, Contest, RowOp, op_contest
from fusezoo.ops import layer_norm

OP = RowOp(
    "layer_norm",
    lambda x, weight, bias: layer_norm(x, weight.shape, weight, bias),
    lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    {torch.float32: 1.1, torch.bfloat16: 1.6},
    matrices=1,
    vectors=2,
    passes=5,
)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    def tiny() -> Contest:
        return op_contest(OP.ours, {"eager": OP.stock}, *OP.operands(4, 64, torch.float32, device))

    yield from OP.cases(device, quick)
    yield Case("host cost: layer_norm", "4 x 64", 1 / 1.5, tiny)
