"""Attention."""

OPS = []
