"""Puts fused layers into an existing model.

`swap` walks the model, `leaves` and `blocks` recognise modules, `retype` gives them their new
classes, and `check` compares the result with the stock model.
"""

from fusezoo.layers._swap import pickles
from fusezoo.layers._swap.errors import SwapError
from fusezoo.layers._swap.report import SwapReport
from fusezoo.layers._swap.rules import register_swap_rule
from fusezoo.layers._swap.swap import swap

__all__ = ["SwapError", "SwapReport", "register_swap_rule", "swap"]

pickles.keep_old_names()
