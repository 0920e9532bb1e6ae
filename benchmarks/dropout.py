"""dropout against torch's."""

import torch
from torch.nn import functional

from benchmarks.case import RowOp
from fusezoo.ops import dropout

OP = RowOp(
    "dropout",
    lambda x: dropout(x, 0.1),
    lambda x: functional.dropout(x, 0.1),
    {torch.float32: 1.0},
    matrices=1,
    vectors=0,
    passes=4,
)
cases = OP.cases
