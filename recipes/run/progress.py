"""A progress bar over the run's steps. Lightning's counts the batches of an epoch."""

import sys
import threading
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from fusezoo.recipes.run.steps import AfterStep, is_ending
from fusezoo.recipes.run.summary import Summary


class StepProgress(AfterStep):
    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._bar: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The default lock is a semaphore, which Python reports as leaked when a process is killed.
        Tqdm.set_lock(threading.RLock())
        self._bar = Tqdm(
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not trainer.is_global_zero,
        )

    def after_step(self, trainer: Trainer) -> None:
        values = self._summary.values
        shown = {key: f"{values[key]:.4f}" for key in ("train_loss", "val_loss") if key in values}
        self._bar.set_postfix(shown | trainer.progress_bar_metrics, refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)
        if is_ending(trainer):
            self._bar.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
