"""Sends a module's calls of `F.scaled_dot_product_attention` to `ops.attention`.

`reach` finds the modules that may make one, and `scope` catches the calls. So a wrong guess costs
a little time, or a kernel, and never changes a result.
"""

from fusezoo.layers._swap.attention.recognise import (
    match_attention,
    match_stored_attention,
)
from fusezoo.layers._swap.attention.scope import WITHOUT_DROPOUT, torchs_dropout

__all__ = ["WITHOUT_DROPOUT", "match_attention", "match_stored_attention", "torchs_dropout"]
