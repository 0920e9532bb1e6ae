"""Optimizers."""

from fusezoo.optim.merged_momentum import MergedMomentum

__all__ = ["MergedMomentum"]
