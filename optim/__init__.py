"""Optimizers."""

from fusezoo.optim.merged_adamw import MergedAdamW
from fusezoo.optim.merged_momentum import MergedMomentum

__all__ = ["MergedAdamW", "MergedMomentum"]
