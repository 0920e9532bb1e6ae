"""`summary.json`: how the run stands, how fast it went and what it ran on."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import fusezoo
from fusezoo.recipes.errors import DivergedError, StoppedError, one_line
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run import usage
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.steps import AfterStep, StepMetrics, is_ending

_STATUS_AFTER: dict[type, str] = {
    StoppedError: "interrupted",
    KeyboardInterrupt: "interrupted",
    DivergedError: "diverged",
}


class Summary(AfterStep):
    """Its state is the summary, so a checkpoint and its summary cannot disagree."""

    state_key = "Supervisor"  # Stored checkpoints have it under this name.

    def __init__(self, folder: RunFolder, metrics: StepMetrics) -> None:
        self._folder = folder
        self._metrics = metrics
        self._recipe: Recipe | None = None
        self.values: dict[str, Any] = {
            "status": "running",
            "steps": 0,
            "max_steps": 0,
            "wall_time": 0.0,
            "timed_items": 0,
            "timed_seconds": 0.0,
            "peak_memory_bytes": 0,
            "kernel_calls": {},
        }

    def state_dict(self) -> dict[str, Any]:
        self._measure_usage()
        return self.values

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.values = state_dict | {"status": "running"}
        self.values.pop("reason", None)

    def write(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            self.add_outputs(_written_by_others(trainer))
            self._folder.write_summary(self.values)

    def add_outputs(self, paths: Iterable[str | Path]) -> None:
        """For `overwrite=true`, which removes them."""
        names = filter(None, map(self._folder.name_of, paths))
        self.values["outputs"] = sorted({*names, *self.values.get("outputs", ())})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recipe = cast(Recipe, pl_module)
        usage.reset_peak_memory(pl_module.device)
        self.values |= _describe_setup(trainer, self._recipe)
        self._first_step = trainer.global_step + 1
        self._calls_seen = usage.kernel_calls()
        self.write(trainer)
        self._run_began = time.perf_counter() - self.values["wall_time"]

    def after_step(self, trainer: Trainer) -> None:
        assert self._recipe is not None
        step = trainer.global_step
        self._metrics.collect(trainer)
        # A process's first step pays for compiling and warming up.
        if step > self.values["steps"] and (step > self._first_step or is_ending(trainer)):
            self.values["timed_items"] += self._recipe.items_per_step
            self.values["timed_seconds"] += self._metrics.pace["step_time"]
        wall_time = time.perf_counter() - self._run_began
        self.values |= self._metrics.values | {"steps": step, "wall_time": wall_time}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        completed = self.values["status"] == "completed" and isinstance(exception, StoppedError)
        if self._recipe is None or completed:
            return
        self._measure_usage()
        status = _STATUS_AFTER.get(type(exception), "failed")
        self.values |= {"status": status, "reason": one_line(exception)}
        with suppress(OSError):  # On a full disk, the first error is the one to report.
            self.write(trainer)

    def _measure_usage(self) -> None:
        if self._recipe is None:
            return
        values, calls = self.values, usage.kernel_calls()
        values["kernel_calls"] = dict(Counter(values["kernel_calls"]) + calls - self._calls_seen)
        self._calls_seen = calls
        peak = usage.peak_memory_bytes(self._recipe.device)
        values["peak_memory_bytes"] = max(values["peak_memory_bytes"], peak)
        if values["timed_seconds"]:
            values["throughput"] = values["timed_items"] / values["timed_seconds"]


def _written_by_others(trainer: Trainer) -> list[str]:
    folders = filter(None, (logger.log_dir for logger in trainer.loggers))
    # Only a numbered folder is sure to hold nothing but this run's log.
    paths = [folder for folder in folders if Path(folder).name.startswith("version_")]
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            paths += [*saver.best_k_models, saver.best_model_path, saver.last_model_path]
    return list(filter(None, paths))


def _describe_setup(trainer: Trainer, recipe: Recipe) -> dict[str, Any]:
    fused_optimizer = type(trainer.optimizers[0]).__module__.startswith("fusezoo.")
    uses_fusezoo = recipe.run_settings.layers == "fused" or fused_optimizer
    return {
        "max_steps": trainer.max_steps,
        "backend": usage.backend(recipe.device) if uses_fusezoo else "stock",
        "device": recipe.device.type,
        "processes": trainer.world_size,
        "threads": torch.get_num_threads(),
        "parameters": sum(parameter.numel() for parameter in recipe.parameters()),
        "throughput_unit": recipe.throughput_unit,
        "versions": {name: version(name) for name in ("torch", "lightning")}
        | {"fusezoo": fusezoo.__version__},
    }


def describe_result(summary: dict[str, Any], folder: RunFolder) -> str:
    results = [f"{k} {summary[k]:.4f}" for k in ("val_loss", "energy") if k in summary]
    if "throughput" in summary:
        results.append(f"{summary['throughput']:,.0f} {summary['throughput_unit']}")
    calls = sum(summary["kernel_calls"].values())
    early = f" ({summary['reason']})" if "reason" in summary else ""
    return (
        f"{folder.path}: {summary['steps']} steps{early} in {summary['wall_time']:.1f} s, "
        f"{', '.join(results)}, backend {summary['backend']} ({calls:,} kernel calls)"
    )
