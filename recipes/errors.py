"""The failures that `fusezoo-train` reports in one line, each with its exit code."""

import signal


class RecipeError(Exception):
    """A setting, file or folder that cannot be used."""

    exit_code = 2


class DivergedError(RecipeError):
    """The loss or the weights stopped being finite."""

    exit_code = 1


class StoppedError(BaseException):
    """A signal ended the run, after a checkpoint. Like KeyboardInterrupt, it ends a sweep too."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name} after step {step}")
        self.exit_code = 128 + signal_number


def require(condition: object, key: str, value: object, expected: str) -> None:
    """Refuse the setting `key` unless `condition` holds."""
    if not condition:
        raise RecipeError(f"{key} must be {expected}, got {value!r}")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
