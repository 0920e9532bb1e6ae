"""The check of a swap on the user's example inputs."""

from fusezoo.layers._swap.check.compare import Check, check_swap
from fusezoo.layers._swap.check.example import Example

__all__ = ["Check", "Example", "check_swap"]
