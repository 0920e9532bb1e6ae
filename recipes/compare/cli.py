from fusezoo.compare.cli import main

__all__ = ["main"]
