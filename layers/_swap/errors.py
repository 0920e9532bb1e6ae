"""The error that users see, and the one that marks a module as skipped."""


class SwapError(RuntimeError):
    """A swap, or its undoing, was refused. The model is as it was before the call."""


class UnsuitableError(Exception):
    """A module stays as it is. The message is the reason that the report gives."""
