"""Fused ops as functions."""
