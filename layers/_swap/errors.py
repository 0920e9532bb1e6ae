"""The error that users see, and the one that marks a module as skipped."""


class SwapError(RuntimeError):
    """A swap, or its undoing, was refused. The model is as it was before the call."""


class UnsuitableError(Exception):
    """A module stays as it is. The message is the reason that the report gives."""


def unknown_block(detail: str) -> UnsuitableError:
    return UnsuitableError(f"unrecognised version or kind of block: {detail}")
