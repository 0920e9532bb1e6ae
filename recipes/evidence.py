"""Records what `fusezoo-compare` needs to tell whether runs are paired and gradients equal."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.recording.core import EvidenceWriter
from fusezoo.compare.recording.fingerprints import random_state
from fusezoo.recipes.errors import RecipeError


class RunEvidence(Callback):
    """Writes `evidence.jsonl` in `run_dir`.

    It holds a summary of each initial weight, a digest of every step's batch and dropout masks,
    and a summary of each parameter's gradient, unscaled and unclipped, at steps 1, 4, 16, 64 and
    so on. A batch's digest does not depend on how its rows are split over ranks or accumulation.
    """

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._run_dir = Path(run_dir)
        self._random_state = b""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        precision, steps_done = str(trainer.precision), trainer.global_step
        try:
            self._writer = EvidenceWriter(
                self._run_dir, pl_module, precision, steps_done, trainer.world_size
            )
        except UnusableInput as error:
            raise RecipeError(str(error)) from None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._random_state = random_state(pl_module.device)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Nothing has clipped or unscaled the gradients yet; a step's last backward has their sum.
        if self._writer.wants_gradients:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._writer.take_gradients(None if scaler is None else scaler.get_scale())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        state = random_state(pl_module.device)
        self._writer.add_batch(batch, None if state == self._random_state else state)
        if trainer.global_step >= self._writer.step:
            self._writer.end_step(trainer.global_step)
