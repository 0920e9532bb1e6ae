"""Gates and rotary positions."""

OPS = []
