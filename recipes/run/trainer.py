"""Lightning's Trainer, with the callbacks, loggers and arguments that the config asks for."""

import dataclasses
import importlib.util
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy, Strategy

from fusezoo.recipes.building import REFUSALS, Factory
from fusezoo.recipes.errors import RecipeError, one_line, require
from fusezoo.recipes.evidence import RunEvidence
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run.checkpoint import CheckpointFile
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.hardware import Hardware, cluster_environment
from fusezoo.recipes.run.history import MetricsFile
from fusezoo.recipes.run.progress import StepProgress
from fusezoo.recipes.run.saving import LastCheckpoint, RestartChanged
from fusezoo.recipes.run.signals import StopOnSignal
from fusezoo.recipes.run.steps import StepClock, StepMetrics, StopOnDivergence
from fusezoo.recipes.run.summary import Summary
from fusezoo.recipes.settings import Config, TrainerSettings, unknown_key
from fusezoo.recipes.sharding import ShardedStrategy

Member = TypeVar("Member")

_NO_EPOCHS = "a run has steps and no epochs, so that it can resume at any step"
_OWN_CLIPPING = "the optimizer clips, after unscaling and over all shards; use optim.max_grad_norm"
_NO_RECORD = "the run folder would lack its metrics and its checkpoint"
# Each argument with the values that change nothing, and the reason against any other.
_REFUSED_ARGUMENTS: dict[str, tuple[tuple[Any, ...], str]] = {
    "max_epochs": ((None, -1), f"{_NO_EPOCHS}; use trainer.max_steps"),
    "min_epochs": ((None, 0), f"{_NO_EPOCHS}; use +trainer.min_steps"),
    "limit_train_batches": ((None,), f"{_NO_EPOCHS}; use trainer.max_steps"),
    "overfit_batches": ((0,), f"{_NO_EPOCHS}; use a small data.path"),
    "check_val_every_n_epoch": ((None,), f"{_NO_EPOCHS}; use trainer.validate_every"),
    "reload_dataloaders_every_n_epochs": ((0,), _NO_EPOCHS),
    "gradient_clip_val": ((None, 0), _OWN_CLIPPING),
    "gradient_clip_algorithm": ((None, "norm"), _OWN_CLIPPING),
    "fast_dev_run": ((False,), f"{_NO_RECORD}; use trainer.max_steps=1"),
    "barebones": ((False,), _NO_RECORD),
    "enable_checkpointing": ((None, True), "the run could not be resumed or sampled"),
    "default_root_dir": ((None,), "a run keeps everything in its run_dir"),
    "logger": ((None, False), "loggers are built from +loggers.NAME._target_=CLASS"),
    "callbacks": ((None,), "callbacks are built from +callbacks.NAME._target_=CLASS"),
}
_REFUSED_CALLBACKS: dict[type, str] = {
    callbacks.BatchSizeFinder: "the batches would not follow from the config",
    callbacks.LearningRateFinder: "the learning rate would not follow from the config",
    callbacks.GradientAccumulationScheduler: _NO_EPOCHS,
    callbacks.StochasticWeightAveraging: f"{_NO_EPOCHS}; use WeightAveraging",
}


def build_trainer(recipe: Recipe, hardware: Hardware, steps_done: int) -> tuple[Trainer, Summary]:
    """Nothing is written yet, so a bad setting leaves no folder behind."""
    config, settings = recipe.config, recipe.trainer_settings
    folder = RunFolder(recipe.run_settings.run_dir)
    chosen = _build_group(config, "callbacks", Callback, dirpath=str(folder.checkpoint.parent))
    _check_callbacks(chosen, folder)
    has_bar = any(isinstance(callback, callbacks.ProgressBar) for callback in chosen.values())
    named = _build_group(config, "loggers", Logger, save_dir=str(folder.path))  # type: ignore[type-abstract]
    loggers = list(named.values())
    if recipe.run_settings.tensorboard:
        loggers.append(_tensorboard(folder, steps_done))
    if chosen and not loggers:  # Monitors insist on one. Their values are in metrics.csv.
        loggers.append(DummyLogger())

    clock, stop = StepClock(), StopOnSignal()
    metrics = StepMetrics(clock)
    summary = Summary(folder, metrics)
    in_order = [
        metrics,
        RunEvidence(folder.path),
        RestartChanged(chosen),
        *chosen.values(),
        summary,
        MetricsFile(folder.metrics, metrics, summary),
        *([StepProgress(summary)] if settings.enable_progress_bar and not has_bar else []),
        StopOnDivergence(metrics),
        LastCheckpoint(folder, settings.checkpoint_every, summary, stop),
        stop,
        clock,
    ]
    given = _given_arguments(config, settings)
    arguments: dict[str, Any] = {
        "val_check_interval": settings.validate_every * settings.accumulate_grad_batches,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        **given,
        "accelerator": hardware.accelerator,
        "devices": hardware.devices,
        "num_nodes": settings.num_nodes,
        "strategy": _strategy(settings.strategy, hardware.devices * settings.num_nodes),
        "precision": settings.precision,
        "max_steps": settings.max_steps,
        "accumulate_grad_batches": settings.accumulate_grad_batches,
        "check_val_every_n_epoch": None,
        "callbacks": in_order,
        "logger": loggers,
        "plugins": [CheckpointFile(), cluster_environment(), *given.get("plugins", ())],
        "default_root_dir": folder.path,
        "enable_progress_bar": has_bar,
    }
    try:
        return Trainer(**arguments), summary
    except REFUSALS as error:
        raise RecipeError(f"trainer: {one_line(error)}") from error


def _build_group(config: Config, key: str, kind: type[Member], **offered: Any) -> dict[str, Member]:
    group = config.get(key) or {}
    require(isinstance(group, Mapping), key, group, "a group of settings for each name")
    return {
        name: Factory(f"{key}.{name}", section, kind)(**offered)
        for name, section in group.items()
        if section is not None
    }


def _check_callbacks(chosen: Mapping[str, Callback], folder: RunFolder) -> None:
    for name, callback in chosen.items():
        reasons = [why for kind, why in _REFUSED_CALLBACKS.items() if isinstance(callback, kind)]
        if isinstance(callback, callbacks.ModelCheckpoint):
            beside_ours = callback.dirpath in (None, str(folder.checkpoint.parent.resolve()))
            if beside_ours and (callback.save_last or callback.filename == "last"):
                reasons.append("the run keeps last.ckpt itself; give it another dirpath")
        if reasons:
            raise RecipeError(f"callbacks.{name} cannot be used: {reasons[0]}")


def _given_arguments(config: Config, settings: TrainerSettings) -> dict[str, Any]:
    """Those of Lightning's arguments that were added with `+trainer.NAME=`."""
    own = [field.name for field in dataclasses.fields(settings)]
    parameters = inspect.signature(Trainer).parameters
    given = {name: value for name, value in config["trainer"].items() if name not in own}
    for name, value in list(given.items()):
        key = f"trainer.{name}"
        if name not in parameters:
            raise RecipeError(unknown_key(key, (f"trainer.{k}" for k in [*own, *parameters])))
        if name in _REFUSED_ARGUMENTS:
            harmless, reason = _REFUSED_ARGUMENTS[name]
            if given.pop(name) not in harmless:
                raise RecipeError(f"{key}={value} cannot be used: {reason}")
        elif name == "plugins":
            plugins = value if isinstance(value, list) else [value]
            given[name] = [Factory(key, plugin, object)() for plugin in plugins]
        elif isinstance(value, Mapping) and "_target_" in value:
            given[name] = Factory(key, value, object)()

    batches = settings.accumulate_grad_batches
    interval = given.get("val_check_interval", batches)
    if type(interval) is not int or interval < 1 or interval % batches:
        raise RecipeError(
            f"trainer.val_check_interval={interval} cannot be used: validation must follow the "
            "same whole steps in every run; use trainer.validate_every"
        )
    if given.get("benchmark") and settings.deterministic:
        raise RecipeError(
            "trainer.benchmark=true cannot be used: the run would not repeat bit for bit; "
            "add trainer.deterministic=false"
        )
    return given


def _strategy(name: str, processes: int) -> Strategy | str:
    if name == "fsdp":
        return ShardedStrategy(processes)
    if name == "ddp":
        # DDP reorders its buckets after a process's first step. With more than two terms that
        # changes how sums round, so a resumed run would differ; this search turns it off.
        return DDPStrategy(find_unused_parameters=processes > 2)
    return "auto"


def _tensorboard(folder: RunFolder, steps_done: int) -> TensorBoardLogger:
    if importlib.util.find_spec("tensorboard") is None:
        raise RecipeError("tensorboard=true needs a package: pip install tensorboard")
    return TensorBoardLogger(
        folder.path,
        name="",
        version="tensorboard",
        default_hp_metric=False,
        purge_step=steps_done + 1,
    )
