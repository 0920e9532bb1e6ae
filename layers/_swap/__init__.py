"""Puts fused layers into an existing model.

Pickles of swapped models name `retype.restore` and the fusion classes, with their modules and
fields, so those keep their names and places.
"""

from fusezoo.layers._swap.errors import SwapError
from fusezoo.layers._swap.report import SwapReport
from fusezoo.layers._swap.rules import register_swap_rule
from fusezoo.layers._swap.swap import swap

__all__ = ["SwapError", "SwapReport", "register_swap_rule", "swap"]
