"""What `RunEvidence`, `Recorder` and `TrainerRecorder` share: they only say when things happen."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from fusezoo.compare.readers.evidence_file import FILE_NAME, FORMAT_VERSION, Summaries, read_records
from fusezoo.compare.recording import files
from fusezoo.compare.recording.fingerprints import (
    DIGEST_RANGE,
    describe_dropouts,
    digest,
    row_digests,
    summarize_all,
)


class EvidenceWriter:
    """Writes `evidence.jsonl` from `steps_done` on. All of `processes` make each call."""

    def __init__(
        self, run_dir: Path, model: nn.Module, precision: str, steps_done: int, processes: int
    ) -> None:
        self._path = run_dir / FILE_NAME
        self._model = model
        self._processes = processes
        self._dropouts = describe_dropouts(model)
        self.is_first_process = is_first(processes)
        self._begin_step(steps_done + 1)

        header = {"step": 0, "format_version": FORMAT_VERSION, "precision": precision}
        if steps_done == 0:
            header["weights"] = summarize_all(dict(model.named_parameters()))
        if not self.is_first_process:
            return
        # Steps after the checkpoint are about to run again.
        earlier = read_records(self._path) if steps_done and self._path.exists() else ()
        kept = "".join(_as_line(record) for record in earlier if record["step"] <= steps_done)
        files.write(self._path, kept or _as_line(header))

    def _begin_step(self, step: int) -> None:
        self.step = step
        self._batch_digest = 0
        self._mask_digest = 0
        self._gradients: Summaries | None = None

    @property
    def wants_gradients(self) -> bool:
        """At steps 1, 4, 16, 64 and so on."""
        return self.step.bit_count() == 1 and self.step.bit_length() % 2 == 1

    def add_batch(self, batch: Any, drew_to: bytes | None) -> None:
        """A step's batch, or a part of it. `drew_to` is the random state after, if it changed."""
        rows = row_digests(batch)
        self._batch_digest += sum(rows)
        if drew_to is not None:
            # Masks follow from the generator's state, who drew them, and for which rows.
            self._mask_digest += digest(drew_to + self._dropouts + repr(rows).encode())

    def take_gradients(self, loss_scale: float | None) -> None:
        """Before any clipping; the step's last call counts. With a scale, overflow is no fault."""
        if not self.wants_gradients:
            return
        gradients = {
            name: torch.zeros(()) if parameter.grad is None else parameter.grad
            for name, parameter in self._model.named_parameters()
        }
        summaries = summarize_all(gradients, scale=loss_scale or 1.0)
        skipped_by_scaler = loss_scale is not None and None in summaries.values()
        self._gradients = None if skipped_by_scaler else summaries

    def end_step(self, steps_done: int, extras: Mapping[str, Any] | None = None) -> None:
        digests = [self._batch_digest, self._mask_digest]
        batch, masks = spell_digests(digests, self._model, self._processes)
        if self.is_first_process:
            record: dict[str, Any] = {"step": self.step, "batch": batch, "masks": masks}
            if self._gradients is not None:
                record["gradients"] = self._gradients
            files.append(self._path, _as_line({**record, **(extras or {})}))
        self._begin_step(steps_done + 1)

    def mean_over_processes(self, value: float) -> float:
        (total,) = summed(torch.tensor([value], dtype=torch.float64), self._model, self._processes)
        return float(total / self._processes)


def spell_digests(digests: list[int], model: nn.Module, processes: int) -> list[str | None]:
    """Sums, so that they do not depend on how rows are split over processes."""
    totals = summed(torch.tensor([value % DIGEST_RANGE for value in digests]), model, processes)
    return [f"{total % DIGEST_RANGE:010x}" if total else None for total in totals]


def summed(values: torch.Tensor, model: nn.Module, processes: int) -> list[Any]:
    if processes > 1:
        values = values.to(device_of(model))
        distributed.all_reduce(values)
    return values.tolist()


def is_first(processes: int) -> bool:
    return processes == 1 or distributed.get_rank() == 0


def device_of(model: nn.Module) -> torch.device:
    return next((p.device for p in model.parameters()), torch.device("cpu"))


def process_count() -> int:
    is_running = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_running else 1


def precision_of(model: nn.Module, autocast: torch.dtype | None) -> str:
    """The coarsest in use, under Lightning's name for it."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    for dtype, name in [(torch.bfloat16, "bf16"), (torch.float16, "16")]:
        if dtype in dtypes or dtype == autocast:
            return f"{name}-true" if dtype in dtypes else f"{name}-mixed"
    return "64-true" if dtypes == {torch.float64} else "32-true"


def _as_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n"
