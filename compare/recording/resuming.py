"""Finds the step that a plain loop resumes from, by a few of its weights: no one tells it."""

import math
from pathlib import Path

import torch
from torch import nn

from fusezoo.compare.readers.evidence_file import read_records

_TENSORS, _VALUES_EACH = 4, 3
# One more update moves the weights by less than this share of their size, or this many last moves.
_NEAR, _MOVES = 0.1, 3


def probe(model: nn.Module) -> list[float]:
    """From the last matrices: a norm starts alike in any run, and an embedding seldom moves."""
    local = (getattr(p, "to_local", p.detach)() for p in model.parameters() if p.requires_grad)
    tensors = [tensor for tensor in local if tensor.numel() and tensor.is_floating_point()]
    values: list[float] = []
    for tensor in ([t for t in tensors if t.ndim > 1] or tensors)[-_TENSORS:]:
        flat = tensor.detach().reshape(-1)
        values += flat[:: math.ceil(len(flat) / _VALUES_EACH)].cpu().nan_to_num(0, 0, 0).tolist()
    return [float(f"{value:.9g}") for value in torch.tensor(values).tolist()]


def steps_done(path: Path, now: list[float], batch: str | None) -> int | None:
    """None if the file is of some other run. `now` and `batch` are those of the step at hand."""
    same, first, last, movement = [], None, None, 0.0
    for record in read_records(path) if path.exists() else ():
        if record["step"] == 0:
            continue
        if len(record.get("probe", ())) != len(now):
            return None
        if record["probe"] == now:
            same.append(record)
        movement = math.dist(last["probe"], record["probe"]) if last else 0
        first, last = first or record, record
    if first is None or last is None:
        return 0
    # Steps at a rate of 0, or that a loss scaler skips, leave the weights as they are.
    repeated = [record for record in same if record["batch"] == batch]
    if repeated or (same and (same[0]["step"] == 1 or same[-1] is not last)):
        return int((repeated or same)[0]["step"]) - 1
    distance = math.dist(now, last["probe"])
    if batch == first["batch"] and math.dist(now, first["probe"]) < distance:
        return None  # The first step again, say in another dtype.
    is_next = distance <= max(_NEAR * math.hypot(*now), _MOVES * movement)
    return int(last["step"]) if is_next else None
