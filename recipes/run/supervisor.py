"""Everything that happens between two optimizer steps."""

import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from torch.distributed.tensor import DTensor

import fusezoo
from fusezoo.recipes.errors import DivergedError, StoppedError, one_line
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run import usage
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.history import History
from fusezoo.recipes.run.stop_request import StopRequest

_STATUS_AFTER: dict[type, str] = {
    StoppedError: "interrupted",
    KeyboardInterrupt: "interrupted",
    DivergedError: "diverged",
}


class Supervisor(Callback):
    """Logs, validates, checkpoints and stops a run, in that order, on every process alike.

    Its state is the run's summary, so a checkpoint and its summary cannot disagree.
    """

    state_key = "Supervisor"  # Checkpoints hold the summary under this name.

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self._recipe = recipe
        self._settings = recipe.trainer_settings
        self._folder = folder
        self._stop = StopRequest()
        self._bar: Any = None
        self.summary: dict[str, Any] = {
            "status": "running",
            "steps": 0,
            "max_steps": self._settings.max_steps,
            "wall_time": 0.0,
            "timed_items": 0,
            "timed_seconds": 0.0,
            "peak_memory_bytes": 0,
            "kernel_calls": {},
        }

    def state_dict(self) -> dict[str, Any]:
        return self.summary

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.summary = state_dict | {"status": "running", "max_steps": self._settings.max_steps}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop.listen()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Again, since Lightning has put its own SIGTERM handler in front. That one starts a
        # collective in the middle of another, and exits with 0.
        self._stop.listen()
        usage.reset_peak_memory(pl_module.device)
        self.summary |= self._describe_setup(trainer)
        self._first_step = trainer.global_step + 1
        self._calls_seen = usage.kernel_calls()
        if trainer.is_global_zero:
            self._history = History(self._folder.metrics, trainer.global_step)
            self._folder.write_summary(self.summary)
        # The default lock is a semaphore, which Python reports as leaked when a process is killed.
        Tqdm.set_lock(threading.RLock())
        self._bar = Tqdm(
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not (self._settings.enable_progress_bar and trainer.is_global_zero),
        )
        self._step_began = time.perf_counter()
        self._run_began = self._step_began - self.summary["wall_time"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        if step == self.summary["steps"]:  # Still accumulating.
            return
        recorded, signal_number = self._agree(trainer)
        step_time = time.perf_counter() - self._step_began
        is_last = step == trainer.max_steps
        if is_last or step % self._settings.validate_every == 0:
            with self._evaluating(trainer):
                recorded |= self._recipe.evaluate()
        self._log(trainer, recorded, step_time)

        for name in ("train_loss", "val_loss"):
            if not math.isfinite(recorded.get(name, 0.0)):
                raise _diverged(f"{name} is {recorded[name]}", step)
        if is_last or signal_number or step % self._settings.checkpoint_every == 0:
            if not self._weights_are_finite(trainer):
                raise _diverged("the weights are NaN or infinite", step)
            if is_last:
                self._conclude(trainer)
            self._measure_usage()
            trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
            if trainer.is_global_zero:
                self._folder.write_summary(self.summary)
        if signal_number:
            raise StoppedError(signal_number, step)
        self._step_began = time.perf_counter()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        completed = self.summary["status"] == "completed" and isinstance(exception, StoppedError)
        if self._bar is None or completed:
            return
        self._bar.close()
        self._measure_usage()
        status = _STATUS_AFTER.get(type(exception), "failed")
        if trainer.is_global_zero:
            reason = one_line(exception)
            self._folder.write_summary(self.summary | {"status": status, "reason": reason})

    def _agree(self, trainer: Trainer) -> tuple[dict[str, float], int]:
        """The step's metrics averaged over all processes, and a signal that any of them got."""
        recorded = self._recipe.take_recorded()
        if trainer.world_size == 1:
            return recorded, self._stop.signal_number
        # Each process fills one row, so that a sum hands every row to all of them.
        table = torch.zeros(trainer.world_size, 1 + len(recorded), dtype=torch.float64)
        table[trainer.global_rank] = table.new_tensor(
            [self._stop.signal_number, *recorded.values()]
        )
        table = trainer.strategy.reduce(table.to(self._recipe.device), reduce_op="sum").cpu()
        means = dict(zip(recorded, table[:, 1:].mean(0).tolist(), strict=True))
        return means, int(table[:, 0].max())

    def _log(self, trainer: Trainer, recorded: dict[str, float], step_time: float) -> None:
        step = trainer.global_step
        wall_time = time.perf_counter() - self._run_began
        self.summary |= recorded | {"steps": step, "wall_time": wall_time}
        if step > self._first_step or self._first_step == trainer.max_steps:
            # A process's first step pays for compiling and warming up.
            self.summary["timed_items"] += self._recipe.items_per_step
            self.summary["timed_seconds"] += step_time
        if not trainer.is_global_zero:
            return
        row = recorded | {"lr": self._recipe.learning_rate, "step_time": round(step_time, 6)}
        self._history.append({"step": step, **row, "wall_time": round(wall_time, 6)})
        for logger in trainer.loggers:
            logger.log_metrics(row, step)
        shown = {
            k: f"{self.summary[k]:.4f}" for k in ("train_loss", "val_loss") if k in self.summary
        }
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()

    def _conclude(self, trainer: Trainer) -> None:
        self._bar.close()
        with self._evaluating(trainer):
            self.summary |= self._recipe.conclude(self._folder.path)
        self.summary["status"] = "completed"

    @contextmanager
    def _evaluating(self, trainer: Trainer) -> Iterator[None]:
        self._recipe.eval()
        # Each new shape would be compiled again, which takes longer than it saves.
        stance = "force_eager" if self._recipe.run_settings.compile else "default"
        with torch.no_grad(), torch.compiler.set_stance(stance):  # noqa: SIM117
            with trainer.precision_plugin.val_step_context():
                yield
        for module in self._recipe.modules():
            if hasattr(module, "reshard"):  # With no backward, FSDP leaves the root gathered.
                module.reshard()  # type: ignore[operator]
        self._recipe.train()

    def _weights_are_finite(self, trainer: Trainer) -> bool:
        weights = (p.to_local() if isinstance(p, DTensor) else p for p in self._recipe.parameters())
        finite = all(bool(weight.isfinite().all()) for weight in weights)
        return trainer.strategy.reduce_boolean_decision(finite)

    def _measure_usage(self) -> None:
        summary, calls = self.summary, usage.kernel_calls()
        summary["kernel_calls"] = dict(Counter(summary["kernel_calls"]) + calls - self._calls_seen)
        self._calls_seen = calls
        peak = usage.peak_memory_bytes(self._recipe.device)
        summary["peak_memory_bytes"] = max(summary["peak_memory_bytes"], peak)
        if summary["timed_items"]:
            summary["throughput"] = summary["timed_items"] / summary["timed_seconds"]

    def _describe_setup(self, trainer: Trainer) -> dict[str, Any]:
        recipe = self._recipe
        fused_optimizer = type(trainer.optimizers[0]).__module__.startswith("fusezoo.")
        uses_fusezoo = recipe.run_settings.layers == "fused" or fused_optimizer
        return {
            "backend": usage.backend(recipe.device) if uses_fusezoo else "stock",
            "device": recipe.device.type,
            "processes": trainer.world_size,
            "threads": torch.get_num_threads(),
            "parameters": sum(parameter.numel() for parameter in recipe.parameters()),
            "throughput_unit": recipe.throughput_unit,
            "versions": {name: version(name) for name in ("torch", "lightning")}
            | {"fusezoo": fusezoo.__version__},
        }


def _diverged(what: str, step: int) -> DivergedError:
    return DivergedError(f"{what} at step {step}, so the run stopped; try a lower optim.lr")
