"""`TrainerRecorder`, for the transformers Trainer.

A callback sees no batch, and no gradient before it is clipped, so hooks on the model do the work.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fusezoo.compare.readers import columns
from fusezoo.compare.recording import files
from fusezoo.compare.recording.core import EvidenceWriter, device_of, precision_of, process_count
from fusezoo.compare.recording.files import MetricsFile
from fusezoo.compare.recording.fingerprints import random_state
from fusezoo.ops._core.private import after_backward

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("TrainerRecorder needs a package: pip install transformers") from error


class TrainerRecorder(TrainerCallback):  # type: ignore[misc]
    """Writes every step's loss, the evidence and the settings, for `fusezoo-compare`.

    They go into `run_dir`, by default the Trainer's `output_dir`.
    """

    def __init__(self, run_dir: str | os.PathLike[str] | None = None) -> None:
        self._run_dir = run_dir
        self._hooks: _Hooks | None = None
        self._metrics: MetricsFile | None = None
        self._needs_logged_loss = False

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        self._unhook()  # An exception may have ended the last call of train().
        self._folder = Path(self._run_dir or args.output_dir)
        MetricsFile.check_ours(self._folder)
        autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        precision, done = precision_of(model, autocast), state.global_step
        evidence = EvidenceWriter(self._folder, model, precision, done, process_count())
        # DeepSpeed keeps the gradients to itself.
        self._hooks = _Hooks(model, optimizer, evidence, sees_gradients=not args.deepspeed)
        if evidence.is_first_process:
            self._metrics = MetricsFile(self._folder, done)
            settings = json.loads(args.to_json_string())
            if hasattr(config := getattr(model, "config", None), "to_json_string"):
                settings["model"] = json.loads(config.to_json_string())  # type: ignore[union-attr]
            files.write(self._folder / "hparams.yaml", yaml.safe_dump(settings, sort_keys=False))
            self._write_status("running")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hooks is None:
            return
        evidence, loss = self._hooks.evidence, self._hooks.take_loss()
        evidence.end_step(state.global_step)
        # With label smoothing or a `compute_loss_func`, only the Trainer knows the loss.
        self._needs_logged_loss = loss is None
        if loss is None:
            control.should_log = True
            return
        loss = evidence.mean_over_processes(loss)
        if self._metrics:
            self._metrics.add(state.global_step, {"train_loss": loss})

    def on_log(
        self, args: Any, state: Any, control: Any, *, logs: Mapping[str, Any], **_: Any
    ) -> None:
        values = {
            "val_loss" if name == "eval_loss" else name: value
            for name, value in logs.items()
            if columns.is_loss(name) and name not in ("loss", "train_loss")
        }
        if self._needs_logged_loss and "loss" in logs:
            values |= {"train_loss": logs["loss"], "grad_norm": logs.get("grad_norm", "")}
        if values and self._metrics:
            self._metrics.add(state.global_step, values)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._metrics:
            self._write_status("completed")
        self._unhook()

    def _write_status(self, status: str) -> None:
        summary = {"format_version": 1, "status": status}
        files.write(self._folder / "summary.json", json.dumps(summary) + "\n")

    def _unhook(self) -> None:
        for handle in self._hooks.handles if self._hooks else ():
            handle.remove()
        self._hooks = None


class _Hooks:
    """On the model alone: a hook on a part of a fused block would keep it from running fused."""

    def __init__(
        self, model: nn.Module, optimizer: Any, evidence: EvidenceWriter, sees_gradients: bool
    ) -> None:
        self.evidence = evidence
        self._optimizer = optimizer
        self._before = b""
        self._losses: list[float] = []
        self._is_waiting = False
        self.handles: list[RemovableHandle] = [
            model.register_forward_pre_hook(self._enter),
            model.register_forward_hook(self._leave, with_kwargs=True),
        ]
        for parameter in model.parameters():
            if sees_gradients and parameter.requires_grad:
                self.handles.append(parameter.register_post_accumulate_grad_hook(self._accumulated))

    def take_loss(self) -> float | None:
        losses, self._losses = self._losses, []
        return sum(losses) if losses else None

    def _loss_scale(self) -> float | None:
        scaler = getattr(self._optimizer, "scaler", None)
        return None if scaler is None else float(scaler.get_scale())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, model: nn.Module, args: Any) -> None:
        self._before = random_state(device_of(model))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not (model.training and torch.is_grad_enabled()):
            return
        state = random_state(device_of(model))
        self.evidence.add_batch([args, kwargs], None if state == self._before else state)
        # No other output is touched: the logits may be deferred.
        loss = output.get("loss") if isinstance(output, Mapping) else None
        loss = output[0] if isinstance(output, tuple) and output else loss
        if type(loss) is Tensor and loss.ndim == 0 and loss.requires_grad:
            value = loss.detach().clone()  # The Trainer scales it in place.
            # Its gradient is its weight in the step's loss, however the Trainer accumulates.
            loss.register_hook(lambda weight: self._add_loss(value, weight))

    def _add_loss(self, value: Tensor, weight: Tensor) -> None:
        self._losses.append(float(value) * float(weight) / (self._loss_scale() or 1.0))

    def _accumulated(self, parameter: Tensor) -> None:
        if self._is_waiting or not self.evidence.wants_gradients:
            return
        accumulation = getattr(self._optimizer, "gradient_state", None)
        if accumulation is None or accumulation.sync_gradients:
            self._is_waiting = True
            after_backward(self._take_gradients)

    def _take_gradients(self) -> None:
        # Under reentrant checkpointing, this was perhaps one of many inner passes.
        self._is_waiting = False
        self.evidence.take_gradients(self._loss_scale())
