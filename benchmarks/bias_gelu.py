"""bias_gelu, in its exact form, against torch's add and GELU."""

import torch
from torch.nn import functional

from benchmarks.case import RowOp
from fusezoo.ops import bias_gelu

OP = RowOp(
    "bias_gelu",
    bias_gelu,
    lambda x, bias: functional.gelu(x + bias),
    {torch.float32: 1.8, torch.bfloat16: 2.5},
    matrices=1,
    vectors=1,
    passes=5,
)
cases = OP.cases
