"""Runs one experiment, from its composed config to its finished run folder."""

import dataclasses
import importlib.util
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, Strategy

from fusezoo.recipes.errors import RecipeError
from fusezoo.recipes.evidence import RunEvidence
from fusezoo.recipes.optimization import Optimization, load_class
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run.checkpoint import CheckpointFile, read_checkpoint
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.hardware import (
    Hardware,
    choose_hardware,
    cluster_environment,
    launcher_rank,
    process_group,
)
from fusezoo.recipes.run.history import read_history
from fusezoo.recipes.run.resume import check_resume
from fusezoo.recipes.run.stop_request import restoring_signal_handlers
from fusezoo.recipes.run.supervisor import Supervisor
from fusezoo.recipes.settings import (
    Config,
    RunSettings,
    TrainerSettings,
    flatten,
    read_section,
    unknown_key,
)
from fusezoo.recipes.sharding import ShardedStrategy


@contextmanager
def _explaining_machine_limits() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if "InvalidCxxCompiler" in str(error):
            raise RecipeError(
                "compile=true needs a C++ compiler; install g++ or set CXX"
            ) from error
        # On a CPU, torch has no exception class for this.
        on_cpu = re.search("can't allocate memory|size calculation overflowed", str(error))
        if not (on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise RecipeError(
            "out of memory; use a smaller model or batch, or raise trainer.accumulate_grad_batches"
        ) from error


@_explaining_machine_limits()
def run_experiment(config: Config, overrides: Sequence[str], defaults: Config) -> None:
    """Check everything that can be checked, and only then write to the run folder and train.

    `defaults` has the keys that the config in a checkpoint of this run may lack.
    """
    run = RunSettings.read(config)
    settings = read_section(TrainerSettings, config, "trainer")
    hardware = choose_hardware(settings)
    folder = RunFolder(run.run_dir)
    is_first_process = not launcher_rank()
    must_be_unused = is_first_process and not (run.overwrite or run.resume)
    if must_be_unused:
        folder.check_unused()  # Before the data is read, which can take a while.
    if run.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise RecipeError("tensorboard=true needs a package: pip install tensorboard")

    recipe = build_recipe(config)
    recipe.check_split(hardware.devices * settings.num_nodes * settings.accumulate_grad_batches)
    Optimization(config["optim"], recipe.model.parameters())

    with ExitStack() as stack:
        if is_first_process:
            stack.enter_context(folder.locked())
        if must_be_unused:
            folder.check_unused()
        steps_done = (
            _prepare_resume(recipe, folder, defaults, is_first_process) if run.resume else 0
        )
        if steps_done == settings.max_steps:
            return
        if is_first_process:
            if steps_done == 0:
                folder.clear()
            folder.write_settings(config, overrides)
        with process_group(hardware.devices, _fit_in_worker, config, hardware, steps_done):
            summary = _fit(recipe, hardware, steps_done)
    if is_first_process:
        print(_describe_result(summary, folder))


def build_recipe(config: Config) -> Recipe:
    kind = load_class("recipe", config.get("recipe"), Recipe)
    known = [field.name for field in dataclasses.fields(RunSettings)]
    known += ["optim", "schedule", "trainer", *kind.sections]
    for key in config.keys() - known:
        setting = next(iter(flatten({key: config[key]})), key)
        raise RecipeError(unknown_key(setting, flatten({k: config.get(k) for k in known})))
    return cast(Recipe, kind(config))


def _prepare_resume(
    recipe: Recipe, folder: RunFolder, defaults: Config, is_first_process: bool
) -> int:
    """The number of steps to skip."""
    steps, notes = 0, ["the run has no checkpoint, so it starts again"]
    if folder.checkpoint.exists():
        checkpoint = read_checkpoint(folder.checkpoint)
        changes = check_resume(recipe, checkpoint, defaults)
        steps = checkpoint["global_step"]
        read_history(folder.metrics, steps)
        notes = [f"resuming after step {steps}", *(f"changing {change}" for change in changes)]
        if steps == recipe.trainer_settings.max_steps and is_first_process:
            # A kill may have come between the last checkpoint and its summary.
            summary = checkpoint["callbacks"][Supervisor.state_key]
            folder.write_summary(summary)
            notes = ["the run is already complete", _describe_result(summary, folder)]
    if is_first_process:
        print("\n".join(notes))
    return steps


def _fit_in_worker(config: Config, hardware: Hardware, steps_done: int) -> None:
    _fit(build_recipe(config), hardware, steps_done)


def _fit(recipe: Recipe, hardware: Hardware, steps_done: int) -> dict[str, Any]:
    settings, folder = recipe.trainer_settings, RunFolder(recipe.run_settings.run_dir)
    supervisor = Supervisor(recipe, folder)
    with _quiet_lightning(), _determinism(settings.deterministic), restoring_signal_handlers():
        trainer = Trainer(
            accelerator=hardware.accelerator,
            devices=hardware.devices,
            num_nodes=settings.num_nodes,
            strategy=_strategy(settings.strategy, hardware.devices * settings.num_nodes),
            precision=cast(Any, settings.precision),
            max_steps=settings.max_steps,
            accumulate_grad_batches=settings.accumulate_grad_batches,
            callbacks=[RunEvidence(folder.path), supervisor],
            plugins=[CheckpointFile(), cluster_environment()],
            logger=recipe.run_settings.tensorboard and _tensorboard(folder, steps_done),
            default_root_dir=folder.path,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
        )
        checkpoint = folder.checkpoint.absolute() if steps_done else None
        trainer.fit(recipe, ckpt_path=checkpoint, weights_only=True)
    return supervisor.summary


def _strategy(name: str, processes: int) -> Strategy | str:
    if name == "fsdp":
        return ShardedStrategy(processes)
    if name == "ddp":
        # DDP reorders its buckets after a process's first step. With more than two terms that
        # changes how sums round, so a resumed run would differ; this search turns it off.
        return DDPStrategy(find_unused_parameters=processes > 2)
    return "auto"


def _tensorboard(folder: RunFolder, steps_done: int) -> TensorBoardLogger:
    return TensorBoardLogger(folder.path, name="", version="tensorboard", purge_step=steps_done + 1)


def _describe_result(summary: dict[str, Any], folder: RunFolder) -> str:
    results = [f"{k} {summary[k]:.4f}" for k in ("val_loss", "energy") if k in summary]
    speed = f"{summary['throughput']:,.0f} {summary['throughput_unit']}"
    calls = sum(summary["kernel_calls"].values())
    return (
        f"{folder.path}: {summary['steps']} steps in {summary['wall_time']:.1f} s, "
        f"{', '.join([*results, speed])}, backend {summary['backend']} ({calls:,} kernel calls)"
    )


@contextmanager
def _determinism(enabled: bool) -> Iterator[None]:
    memory: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), memory.fill_uninitialized_memory
    torch.use_deterministic_algorithms(enabled)
    memory.fill_uninitialized_memory = False  # A debugging aid that costs a pass per tensor.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        memory.fill_uninitialized_memory = before[1]


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its tips and banners are about Trainer options that the config does not have."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", message=".*LeafSpec.*")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
