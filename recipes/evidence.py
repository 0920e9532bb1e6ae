"""Records what `fusezoo-compare` needs to tell whether runs are paired and gradients equal."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from fusezoo._atomic import replace_text
from fusezoo.compare.fingerprints import (
    DIGEST_RANGE,
    describe_dropouts,
    digest,
    random_state,
    row_digests,
    summarize_all,
)
from fusezoo.compare.readers.evidence_file import (
    FILE_NAME,
    FORMAT_VERSION,
    Summaries,
    read_records,
)


class RunEvidence(Callback):
    """Writes `evidence.jsonl` in `run_dir`.

    It holds a summary of each initial weight, a digest of every step's batch and dropout masks,
    and a summary of each parameter's gradient, unscaled and unclipped, at steps 1, 4, 16, 64 and
    so on. A batch's digest does not depend on how its rows are split over ranks or accumulation.
    """

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self._path = Path(run_dir) / FILE_NAME
        self._dropouts = b""
        self._random_state = b""
        self._begin_step(1)

    def _begin_step(self, step: int) -> None:
        self._step = step
        self._batch_digest = 0
        self._mask_digest = 0
        self._gradients: Summaries | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_step(trainer.global_step + 1)
        self._dropouts = describe_dropouts(pl_module)
        header = {"step": 0, "format_version": FORMAT_VERSION, "precision": str(trainer.precision)}
        if trainer.global_step == 0:
            header["weights"] = summarize_all(dict(pl_module.named_parameters()))
        if not trainer.is_global_zero:
            return
        records = [header]
        if trainer.global_step > 0 and self._path.exists():
            # Steps after the checkpoint are about to run again.
            records = [r for r in read_records(self._path) if r["step"] <= trainer.global_step]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(self._path, "".join(map(_as_line, records)))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._random_state = random_state(pl_module.device)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Nothing has clipped or unscaled the gradients yet; a step's last backward has their sum.
        if not _is_power_of_four(self._step):
            return
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        gradients = {
            name: torch.zeros(()) if parameter.grad is None else parameter.grad
            for name, parameter in pl_module.named_parameters()
        }
        summaries = summarize_all(gradients, scale=1.0 if scaler is None else scaler.get_scale())
        skipped_by_scaler = scaler is not None and None in summaries.values()
        self._gradients = None if skipped_by_scaler else summaries

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        rows = row_digests(batch)
        self._batch_digest += sum(rows)
        state = random_state(pl_module.device)
        if state != self._random_state:
            # Masks follow from the generator's state, who drew them, and for which rows.
            self._mask_digest += digest(state + self._dropouts + repr(rows).encode())
        if trainer.global_step >= self._step:
            self._write_step(trainer, pl_module.device)
            self._begin_step(trainer.global_step + 1)

    def _write_step(self, trainer: Trainer, device: torch.device) -> None:
        digests = [self._batch_digest % DIGEST_RANGE, self._mask_digest % DIGEST_RANGE]
        if trainer.world_size > 1:
            total = torch.tensor(digests, device=device)
            torch.distributed.all_reduce(total)
            digests = (total % DIGEST_RANGE).tolist()
        if not trainer.is_global_zero:
            return
        batch, masks = (f"{value:010x}" if value else None for value in digests)
        record: dict[str, Any] = {"step": self._step, "batch": batch, "masks": masks}
        if self._gradients is not None:
            record["gradients"] = self._gradients
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_as_line(record))


def _as_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n"


def _is_power_of_four(step: int) -> bool:
    return step.bit_count() == 1 and step.bit_length() % 2 == 1
