"""The failures that `fusezoo-train` reports in one line, each with its exit code."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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


class ReportedError(Exception):
    """Brings the exit code of a job that has printed its error back from another process."""

    @property
    def exit_code(self) -> int:
        return int(self.args[0])


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """A write that fails, as on a full disk, does not say where it was going."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


def require(condition: object, key: str, value: object, expected: str) -> None:
    """Refuse the setting `key` unless `condition` holds."""
    if not condition:
        raise RecipeError(f"{key} must be {expected}, got {value!r}")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
