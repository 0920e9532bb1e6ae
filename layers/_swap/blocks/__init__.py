"""Joins neighbouring layers of a block into one kernel, whatever the block's class.

`tracer` reads the block's forward as a list of steps, `patterns` replaces runs of steps by calls
of `joins` and `gates` by calls of `gating`, `program` writes the new forward, and `probe` compares
it with the old one.
"""

from fusezoo.layers._swap.blocks.joins import Transparent
from fusezoo.layers._swap.blocks.recognise import match_block

__all__ = ["Transparent", "match_block"]
