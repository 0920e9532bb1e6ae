"""Recognises norms, dropouts and GELUs. Pickles of release 0.1.0 name `Norm` and `Gelu` here."""

from fusezoo.layers._swap.leaves.formulas import Gelu, Leaf, Norm, Silu, is_ordinary
from fusezoo.layers._swap.leaves.probe import match_by_probing
from fusezoo.layers._swap.leaves.recognise import list_compound_norm, match_leaf

__all__ = [
    "Gelu",
    "Leaf",
    "Norm",
    "Silu",
    "is_ordinary",
    "list_compound_norm",
    "match_by_probing",
    "match_leaf",
]
