"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a stop at the end of the step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fusezoo.recipes.errors import StoppedError

# SIGUSR1 is the usual warning of SLURM's time limit.
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGUSR1")]
# Wrappers such as `timeout` and torchrun pass on a signal that the process has already had.
_REPEAT_SECONDS = 1.0


class StopOnSignal(Checkpoint):
    """Ends the run before the step that follows an `agree`. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.received = 0
        self._agreed = 0
        self._first_interrupt: float | None = None

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.received = self.received or number
        if number != signal.SIGINT:
            return
        if self._first_interrupt is None:
            self._first_interrupt = time.monotonic()
        elif time.monotonic() - self._first_interrupt > _REPEAT_SECONDS:
            raise KeyboardInterrupt

    def agree(self, trainer: Trainer) -> bool:
        """Whether any process has had a signal. Every process must ask."""
        self._agreed = self.received
        if trainer.world_size > 1:
            number = torch.tensor(self._agreed, device=trainer.strategy.root_device)
            torch.distributed.all_reduce(number, torch.distributed.ReduceOp.MAX)
            self._agreed = int(number)
        return bool(self._agreed)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.listen()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Again, since Lightning has put its own SIGTERM handler in front. That one starts a
        # collective in the middle of another, and exits with 0.
        self.listen()

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._agreed:  # Only now have the loggers had the last step.
            raise StoppedError(self._agreed, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.agree(trainer):  # The run is complete, but its sweep has to end.
            raise StoppedError(self._agreed, trainer.global_step)


@contextmanager
def restoring_signal_handlers() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning makes it an exit with 1.
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
