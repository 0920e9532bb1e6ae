"""Records what `fusezoo-compare` needs to tell whether runs are paired and gradients equal."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from fusezoo.recipes.atomic import replace_text
from fusezoo.recipes.compare.evidence_file import (
    FILE_NAME,
    FORMAT_VERSION,
    PROJECTIONS,
    Summaries,
    read_records,
)

# The projections are part of the stored format: summaries made with others cannot be compared.
_PERIOD = 4099  # Prime, so that folding a tensor does not line up its rows.
# Narrow enough for the sum over any number of ranks to fit in an int64.
_DIGEST_BYTES = 5
_DIGEST_RANGE = 256**_DIGEST_BYTES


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
        self._dropouts = _describe_dropouts(pl_module)
        header = {"step": 0, "format_version": FORMAT_VERSION, "precision": str(trainer.precision)}
        if trainer.global_step == 0:
            header["weights"] = _summarize_all(dict(pl_module.named_parameters()))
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
        self._random_state = _random_state(pl_module.device)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Nothing has clipped or unscaled the gradients yet; a step's last backward has their sum.
        if not _is_power_of_four(self._step):
            return
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        gradients = {
            name: torch.zeros(()) if parameter.grad is None else parameter.grad
            for name, parameter in pl_module.named_parameters()
        }
        summaries = _summarize_all(gradients, scale=1.0 if scaler is None else scaler.get_scale())
        skipped_by_scaler = scaler is not None and None in summaries.values()
        self._gradients = None if skipped_by_scaler else summaries

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        rows = _row_digests(batch)
        self._batch_digest += sum(rows)
        state = _random_state(pl_module.device)
        if state != self._random_state:
            # Masks follow from the generator's state, who drew them, and for which rows.
            self._mask_digest += _digest(state + self._dropouts + repr(rows).encode())
        if trainer.global_step >= self._step:
            self._write_step(trainer, pl_module.device)
            self._begin_step(trainer.global_step + 1)

    def _write_step(self, trainer: Trainer, device: torch.device) -> None:
        digests = [self._batch_digest % _DIGEST_RANGE, self._mask_digest % _DIGEST_RANGE]
        if trainer.world_size > 1:
            total = torch.tensor(digests, device=device)
            torch.distributed.all_reduce(total)
            digests = (total % _DIGEST_RANGE).tolist()
        if not trainer.is_global_zero:
            return
        batch, masks = (f"{digest:010x}" if digest else None for digest in digests)
        record: dict[str, Any] = {"step": self._step, "batch": batch, "masks": masks}
        if self._gradients is not None:
            record["gradients"] = self._gradients
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_as_line(record))


def _as_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n"


def _is_power_of_four(step: int) -> bool:
    return step.bit_count() == 1 and step.bit_length() % 2 == 1


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:_DIGEST_BYTES], "little")


def _tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(item)


def _row_digests(batch: Any) -> list[int]:
    """One digest for each example, over its row in every tensor of the batch."""
    rows: dict[int, bytes] = {}
    for tensor in _tensors_in(batch):
        if tensor.ndim == 0 or tensor.numel() == 0:
            continue
        raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        for index, row in enumerate(raw.reshape(len(tensor), -1)):
            rows[index] = rows.get(index, b"") + row.tobytes()
    return [_digest(row) for row in rows.values()]


def _random_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)


def _describe_dropouts(model: torch.nn.Module) -> bytes:
    """Two kinds of dropout may advance the generator alike and still draw different masks."""
    rates = ((type(module).__name__, getattr(module, "p", None)) for module in model.modules())
    return repr([(kind, p) for kind, p in rates if isinstance(p, float) and p > 0]).encode()


@functools.cache
def _projection_matrix() -> torch.Tensor:
    noise = bytearray(hashlib.shake_128(b"fusezoo").digest(_PERIOD * PROJECTIONS))
    uniform = torch.frombuffer(noise, dtype=torch.uint8).double() - 127.5
    return (uniform / math.sqrt(PROJECTIONS * (256**2 - 1) / 12)).view(_PERIOD, PROJECTIONS)


def _summarize(tensor: torch.Tensor, scale: float) -> list[float] | None:
    if hasattr(tensor, "full_tensor"):  # A DTensor: every rank takes part in the gather.
        tensor = tensor.full_tensor()
    flat = tensor.to_dense().reshape(-1).cpu()
    folded = torch.zeros(_PERIOD, dtype=torch.float64)
    squares = 0.0
    for chunk in flat.split(256 * _PERIOD):
        wide = torch.nn.functional.pad(chunk.double(), (0, -len(chunk) % _PERIOD))
        folded += wide.view(-1, _PERIOD).sum(0)
        squares += wide.dot(wide).item()
    if not math.isfinite(squares):
        return None
    values = [math.sqrt(squares), *(folded @ _projection_matrix()).tolist()]
    return [value / scale for value in values]


@torch.no_grad()
def _summarize_all(tensors: Mapping[str, torch.Tensor], scale: float = 1.0) -> Summaries:
    # torch.compile's wrapper adds to the names.
    return {name.replace("_orig_mod.", ""): _summarize(t, scale) for name, t in tensors.items()}
