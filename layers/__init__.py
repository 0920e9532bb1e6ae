"""Fused ops as modules."""
