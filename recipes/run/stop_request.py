"""Turns Ctrl-C and SIGTERM into a request to stop at the end of the step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Wrappers such as `timeout` and torchrun pass on a signal that the process has already had.
_REPEAT_SECONDS = 1.0


class StopRequest:
    """`signal_number` is 0 until a signal comes. A later Ctrl-C gives up on the checkpoint."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._first_interrupt: float | None = None

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.signal_number = self.signal_number or number
        if number != signal.SIGINT:
            return
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
        elif time.monotonic() - self._first_interrupt > _REPEAT_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def restoring_signal_handlers() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
