"""rms_norm against torch's."""

import torch
from torch.nn import functional

from benchmarks.case import RowOp
from fusezoo.ops import rms_norm

OP = RowOp(
    "rms_norm",
    lambda x, weight: rms_norm(x, weight.shape, weight, 1e-6),
    lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    {torch.float32: 1.4},
    matrices=1,
    vectors=1,
    passes=5,
)
cases = OP.cases
