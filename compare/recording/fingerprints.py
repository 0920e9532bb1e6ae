"""Digests of batches and masks, and summaries of tensors: what a recorder stores of a step."""

import functools
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fusezoo.compare.readers.evidence_file import PROJECTIONS, Summaries

# The projections are part of the stored format: summaries made with others cannot be compared.
_PERIOD = 4099  # Prime, so that folding a tensor does not line up its rows.
# Narrow enough for the sum over any number of ranks to fit in an int64.
_DIGEST_BYTES = 5
DIGEST_RANGE = 256**_DIGEST_BYTES


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:_DIGEST_BYTES], "little")


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        yield torch.from_numpy(batch.copy())
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(item)


def row_digests(batch: Any) -> list[int]:
    """One digest for each example, over its row in every tensor of the batch."""
    rows: dict[int, bytes] = {}
    for tensor in tensors_in(batch):
        if tensor.ndim == 0 or tensor.numel() == 0:
            continue
        raw = tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
        for index, row in enumerate(raw.reshape(len(tensor), -1)):
            rows[index] = rows.get(index, b"") + row.tobytes()
    return [digest(row) for row in rows.values()]


def random_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)


def describe_dropouts(model: torch.nn.Module) -> bytes:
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
    tensor = tensor.to_dense()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).cpu()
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
def summarize_all(tensors: Mapping[str, torch.Tensor], scale: float = 1.0) -> Summaries:
    # torch.compile's wrapper adds to the names.
    return {name.replace("_orig_mod.", ""): _summarize(t, scale) for name, t in tensors.items()}
