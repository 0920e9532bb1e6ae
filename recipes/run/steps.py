"""Callbacks that tell when an optimizer step is over, and what it measured."""

import math
import time
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fusezoo.recipes.errors import DivergedError
from fusezoo.recipes.recipe import Recipe, exactly


def is_ending(trainer: Trainer) -> bool:
    stops_early = trainer.should_stop and trainer.global_step >= (trainer.min_steps or 0)
    return stops_early or trainer.global_step == trainer.max_steps


def _has_stepped(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


class AfterStep(Checkpoint):
    """`after_step` follows each optimizer step, and its validation if it has one.

    Lightning runs a Checkpoint after all other callbacks, so these see what those decided.
    """

    def after_step(self, trainer: Trainer) -> None:
        raise NotImplementedError

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not _has_stepped(trainer, batch_idx):
            return
        assert trainer.val_check_batch
        is_due = is_ending(trainer) or (batch_idx + 1) % trainer.val_check_batch == 0
        if not (is_due and trainer.enable_validation and any(trainer.num_val_batches)):
            self.after_step(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.after_step(trainer)


class StepClock(AfterStep):
    """As the last callback, it leaves validation and checkpoints out of a step's time."""

    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def after_step(self, trainer: Trainer) -> None:
        self._began = time.perf_counter()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.after_step(trainer)


class StepMetrics(Callback):
    """Logs what the recipe recorded in a step. As the first callback, it does so for the others.

    Attributes:
        values: What was recorded or logged in the latest step and its validation.
        pace: That step's `lr` and `step_time`.
    """

    def __init__(self, clock: StepClock) -> None:
        self._clock = clock
        self.values: dict[str, float] = {}
        self.pace: dict[str, float] = {}
        # Lightning keeps the last value of every name for ever. These tell which are new.
        self._own = {"step", "lr", "step_time"}
        self._of_validation: set[str] = set()
        self._seen: dict[str, torch.Tensor] = {}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # A DataModule's `on_before_batch_transfer` takes the place of the recipe's.
        cast(Recipe, pl_module).prepare_for_batch(batch_idx)
        # The loggers' count, which a resume leaves one off.
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not _has_stepped(trainer, batch_idx):
            return
        recipe = cast(Recipe, pl_module)
        self.values = _mean_over_processes(trainer, recipe.take_recorded())
        self.pace = {"lr": recipe.learning_rate, "step_time": round(self._clock.elapsed(), 6)}
        self._own |= self.values.keys()
        for_loggers = self.pace | {"step": trainer.global_step} if trainer.loggers else {}
        recipe.log_dict(exactly(self.values | for_loggers), batch_size=1)
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Lightning then validates.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.loggers:  # Or they would count from 0.
            pl_module.log_dict(exactly({"step": trainer.global_step}))

    def collect(self, trainer: Trainer) -> None:
        """Add to `values` what has gone through `self.log` since the last call."""
        logged = dict(trainer.callback_metrics)
        old = self._own | self._of_validation
        if trainer.validating:
            before = self._before_validation
            self._of_validation |= logged.keys() - before.keys()
            # Validation may report under a name that training has too.
            old = {"step", *(name for name in self._own if logged.get(name) is before.get(name))}
        for name, value in logged.items():
            if name not in old and value is not self._seen.get(name):
                self.values[name] = float(value)
        self._seen = logged


def _mean_over_processes(trainer: Trainer, values: dict[str, float]) -> dict[str, float]:
    if trainer.world_size == 1 or not values:
        return values
    own = torch.tensor([*values.values()], dtype=torch.float64, device=trainer.strategy.root_device)
    means = trainer.strategy.reduce(own, reduce_op="sum") / trainer.world_size
    return dict(zip(values, means.tolist(), strict=True))


class StopOnDivergence(AfterStep):
    def __init__(self, metrics: StepMetrics) -> None:
        self._metrics = metrics

    def after_step(self, trainer: Trainer) -> None:
        losses = {name: self._metrics.values.get(name, 0.0) for name in ("train_loss", "val_loss")}
        faults = [f"{name} is {loss}" for name, loss in losses.items() if not math.isfinite(loss)]
        if trainer.strategy.reduce_boolean_decision(bool(faults), all=False):
            fault = faults[0] if faults else "another process's loss is NaN or infinite"
            raise diverged(fault, trainer.global_step)


def diverged(what: str, step: int) -> DivergedError:
    return DivergedError(f"{what} at step {step}, so the run stopped; try a lower optim.lr")
