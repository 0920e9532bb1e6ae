"""Whole training steps: a swapped model against stock, eager and compiled."""
