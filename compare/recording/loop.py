"""`Recorder`, for a training loop of one's own."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.compare.readers import evidence_file
from fusezoo.compare.readers.settings import precision_named
from fusezoo.compare.recording import resuming
from fusezoo.compare.recording.core import (
    EvidenceWriter,
    device_of,
    is_first,
    precision_of,
    process_count,
    spell_digests,
    summed,
)
from fusezoo.compare.recording.files import MetricsFile
from fusezoo.compare.recording.fingerprints import (
    describe_dropouts,
    random_state,
    row_digests,
    tensors_in,
)


class Recorder:
    """Writes a loop's losses and its evidence into `run_dir`, for `fusezoo-compare`.

    Under DDP, every process makes one and calls `step`. A resumed run continues the files from
    the step that its weights belong to, unless `steps_done` says which. `precision`, such as
    "bf16-mixed", is needed only where autocast is turned on inside the model's `forward`.
    """

    def __init__(
        self,
        model: nn.Module,
        run_dir: str | os.PathLike[str],
        *,
        steps_done: int | None = None,
        precision: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if steps_done is not None and steps_done < 0:
            raise ValueError(f"steps_done must be 0 or more, got {steps_done}")
        if precision is not None and not precision_named(precision):
            raise ValueError(f"precision must be a name such as 'bf16-mixed', got {precision!r}")
        self._folder = Path(run_dir).expanduser().absolute()
        MetricsFile.check_ours(self._folder)
        self._model = _unwrapped(model)
        self._steps_done, self._precision = steps_done, precision
        self._evidence: EvidenceWriter | None = None
        self._metrics: MetricsFile | None = None
        self._early_values: dict[str, float] = {}
        self._watch = _ForwardWatch(self._model)

    def step(self, loss: Tensor | float, batch: Any, *, loss_scale: float | None = None) -> None:
        """Call it after a step's last backward, before clipping and the update.

        `loss` is the whole step's, unscaled. `batch` holds its tensors, with examples on
        dimension 0, or is the list of its micro-batches. With a `GradScaler`, call `unscale_`
        first, or pass `loss_scale=scaler.get_scale()`.
        """
        value = _number("loss", loss)
        if all(parameter.grad is None for parameter in self._model.parameters()):
            raise RuntimeError(
                "no parameter has a gradient; call step after backward, before zero_grad"
            )
        parts, drew_to = self._watch.split(batch)
        evidence = self._evidence or self._start(parts)
        for part, state in zip(parts, drew_to, strict=True):
            evidence.add_batch(part, state)
        # float16 overflows now and then, and the loop's scaler skips that step.
        may_overflow = precision_named(self._precision or "") == "16"
        evidence.take_gradients(loss_scale or (1.0 if may_overflow else None))
        step, value = evidence.step, evidence.mean_over_processes(value)
        evidence.end_step(step, {"probe": resuming.probe(self._model)})
        if self._metrics:
            self._metrics.add(step, {"train_loss": value})

    def log(self, **values: Tensor | float) -> None:
        """Adds values such as `val_loss` to the last step. The first process's are written."""
        numbers = {name: _number(name, value) for name, value in values.items()}
        if self._evidence is None:
            self._early_values |= numbers
        elif self._metrics:
            self._metrics.add(self._evidence.step - 1, numbers)

    def close(self) -> None:
        """Takes the hooks off the model. The files are complete without this."""
        self._watch.remove()

    def _start(self, parts: list[Any]) -> EvidenceWriter:
        """Only now are the weights sure to be loaded, and the precision known."""
        processes, steps_done = process_count(), self._steps_done
        if steps_done is None:
            rows = sum(row for part in parts for row in row_digests(part))
            (batch,) = spell_digests([rows], self._model, processes)
            found = self._find_steps_done(batch) if is_first(processes) else 0
            (steps_done,) = summed(torch.tensor([found]), self._model, processes)
        self._precision = self._precision or precision_of(self._model, self._watch.autocast)
        evidence = EvidenceWriter(self._folder, self._model, self._precision, steps_done, processes)
        if evidence.is_first_process:
            self._metrics = MetricsFile(self._folder, steps_done)
            if self._early_values:
                self._metrics.add(steps_done, self._early_values)
        self._evidence = evidence
        return evidence

    def _find_steps_done(self, batch: str | None) -> int:
        path = self._folder / evidence_file.FILE_NAME
        steps_done = resuming.steps_done(path, resuming.probe(self._model), batch)
        if steps_done is None:
            kept = Path(tempfile.mkdtemp(prefix="earlier-", dir=self._folder))
            for file in filter(Path.exists, [path, self._folder / "metrics.csv"]):
                file.rename(kept / file.name)
            warnings.warn(
                f"{self._folder} held a run with other weights, which is now in {kept}; "
                "to continue a run from a given step, pass steps_done",
                stacklevel=4,
            )
        return steps_done or 0


class _ForwardWatch:
    """Sees a step's forward passes: their autocast, their rows, and what they draw at random.

    It hooks the model alone: a hook on a part of a fused block would keep it from running fused.
    """

    def __init__(self, model: nn.Module) -> None:
        self.autocast: torch.dtype | None = None
        self._model = model
        self._before, self._rows = b"", 0
        self._drew_to: list[bytes | None] = []
        self._handles = [
            model.register_forward_pre_hook(self._enter, with_kwargs=True),
            model.register_forward_hook(self._leave),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _enter(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        device = device_of(model)
        if torch.is_autocast_enabled(device.type):
            self.autocast = torch.get_autocast_dtype(device.type)
        if not torch.compiler.is_compiling():  # The rest would break the graph.
            self._before = random_state(device)
            self._rows += _count_rows([args, kwargs])

    def _leave(self, model: nn.Module, *_: Any) -> None:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            state = random_state(device_of(model))
            self._drew_to.append(None if state == self._before else state)

    def split(self, batch: Any) -> tuple[list[Any], list[bytes | None]]:
        """The micro-batches, and the random state after each that drew. Begins the next step."""
        drew_to, rows = self._drew_to, self._rows
        self._drew_to, self._rows = [], 0
        # Not `[inputs, targets]`, whose rows would add up to twice those that the model saw.
        is_list = isinstance(batch, list | tuple) and len(batch) == len(drew_to) > 1
        if is_list and sum(map(_count_rows, batch)) == rows:
            return list(batch), drew_to
        if not drew_to and describe_dropouts(self._model) != b"[]" and self._model.training:
            drew_to = [random_state(device_of(self._model))]  # Compiled, or not called as a whole.
        return [batch], [b"".join(filter(None, drew_to)) or None]


def _unwrapped(model: nn.Module) -> nn.Module:
    """Wrappers add to the names of parameters, and the loop may call what is inside them."""
    children = dict(model.named_children())
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    return _unwrapped(children["_orig_mod"]) if "_orig_mod" in children else model


def _count_rows(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 0)


def _number(name: str, value: Tensor | float) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must be one number, got a tensor of shape {tuple(value.shape)}")
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a number or a tensor, got {type(value).__name__}"
        ) from None
