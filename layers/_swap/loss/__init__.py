"""`swap(loss=True)`: the output layer gives deferred logits, whose cross-entropy is fused."""

from fusezoo.layers._swap.loss.find import advice, output_layers
from fusezoo.layers._swap.loss.scope import Deferring, matches_for

__all__ = ["Deferring", "advice", "matches_for", "output_layers"]
