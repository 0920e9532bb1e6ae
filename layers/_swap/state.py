"""Lets a model run without leaving a trace in it or in the random generators."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from fusezoo.ops._core.private import version


@contextmanager
def preserved_rng(devices: set[torch.device]) -> Iterator[None]:
    """Rewinds Python's, NumPy's and torch's generators, on the CPU and on `devices`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def probing() -> Iterator[None]:
    """Sets aside the caller's modes, for a probe that runs on the CPU."""
    with (
        preserved_rng(set()),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        yield


def devices_of(model: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in (*model.parameters(), *model.buffers())}


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Rewinds the generators and the model's buffers, such as batch-norm statistics."""
    slots = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    values = [(buffer, version(buffer), buffer.detach().clone()) for buffer in _mutable(model)]
    try:
        with preserved_rng(devices_of(model)):
            yield
    finally:
        for buffers, saved in slots:
            buffers.clear()
            buffers.update(saved)
        with torch.no_grad():
            for buffer, before, value in values:
                # Batch norm writes its statistics without bumping their version.
                if version(buffer) != before or _differs(buffer, value):
                    buffer.copy_(value)


def _mutable(model: nn.Module) -> list[torch.Tensor]:
    return [b for b in model.buffers() if not (b.is_meta or b.is_inference())]


def _differs(buffer: torch.Tensor, value: torch.Tensor) -> bool:
    return buffer.layout == torch.strided and not torch.equal(buffer, value)
