"""Callbacks that decide when `checkpoints/last.ckpt` is written, and what comes back from it."""

from collections.abc import Mapping
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.distributed.tensor import DTensor

from fusezoo.recipes.recipe import Recipe, evaluating
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.signals import StopOnSignal
from fusezoo.recipes.run.steps import AfterStep, diverged, is_ending
from fusezoo.recipes.run.summary import Summary


class LastCheckpoint(AfterStep):
    """Saves at intervals, on a signal and at the end, but never weights that are not finite."""

    def __init__(self, folder: RunFolder, every: int, summary: Summary, stop: StopOnSignal) -> None:
        self._folder, self._every, self._summary, self._stop = folder, every, summary, stop

    def after_step(self, trainer: Trainer) -> None:
        is_due = self._stop.agree(trainer) or trainer.global_step % self._every == 0
        if is_due and not is_ending(trainer):
            _check_weights(trainer)
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _check_weights(trainer)
        recipe, summary = cast(Recipe, pl_module).eval(), self._summary.values
        before = set(self._folder.path.iterdir()) if trainer.is_global_zero else set()
        with evaluating(recipe):
            summary |= recipe.conclude(self._folder.path)
        if trainer.is_global_zero:
            self._summary.add_outputs(set(self._folder.path.iterdir()) - before)
        summary["status"] = "completed"
        if trainer.global_step < trainer.max_steps:
            summary["reason"] = "stopped early by a callback"
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
        self._summary.write(trainer)


def _check_weights(trainer: Trainer) -> None:
    parameters = trainer.lightning_module.parameters()
    weights = (p.to_local() if isinstance(p, DTensor) else p for p in parameters)
    finite = all(bool(weight.isfinite().all()) for weight in weights)
    if not trainer.strategy.reduce_boolean_decision(finite):
        raise diverged("the weights are NaN or infinite", trainer.global_step)


class RestartChanged(Callback):
    """A callback with new settings starts afresh: its state may hold the old, such as patience."""

    def __init__(self, callbacks: Mapping[str, Callback]) -> None:
        self._callbacks = callbacks

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        before = checkpoint["hyper_parameters"]["config"].get("callbacks") or {}
        for name, callback in self._callbacks.items():
            if before.get(name) != cast(Recipe, pl_module).config["callbacks"][name]:
                checkpoint["callbacks"].pop(callback.state_key, None)
