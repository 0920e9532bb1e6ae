"""Cross-entropies."""

OPS = []
