"""residual_bias against the same sum in torch. An alpha other than 1 gives backward work to do."""

import torch

from benchmarks.case import RowOp
from fusezoo.ops import residual_bias

OP = RowOp(
    "residual_bias",
    lambda x, residual, bias: residual_bias(x, residual, bias, alpha=0.5),
    lambda x, residual, bias: torch.add(x, residual, alpha=0.5) + bias,
    {torch.float32: 1.3},
    matrices=2,
    vectors=1,
    passes=5,
)
cases = OP.cases
