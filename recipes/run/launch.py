"""Runs one experiment, from its composed config to its finished run folder."""

import dataclasses
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningDataModule, Trainer

from fusezoo.recipes.batches import replayed
from fusezoo.recipes.errors import RecipeError, naming, one_line
from fusezoo.recipes.optimization import Optimization, load_class
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run.checkpoint import read_checkpoint
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.hardware import Hardware, choose_hardware, launcher_rank, process_group
from fusezoo.recipes.run.history import read_history
from fusezoo.recipes.run.resume import check_resume
from fusezoo.recipes.run.signals import restoring_signal_handlers
from fusezoo.recipes.run.summary import Summary, describe_result
from fusezoo.recipes.run.trainer import build_trainer
from fusezoo.recipes.settings import Config, RunSettings, TrainerSettings, flatten, unknown_key


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """Some that the user can mend have no exception class of their own."""
    try:
        yield
    except (MemoryError, RuntimeError, MisconfigurationException) as error:
        text = str(error)
        on_cpu = re.search("can't allocate memory|size calculation overflowed", text)
        if "InvalidCxxCompiler" in text:
            message = "compile=true needs a C++ compiler; install g++ or set CXX"
        elif on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError):
            message = (
                "out of memory; use a smaller model or batch, "
                "or raise trainer.accumulate_grad_batches"
            )
        elif isinstance(error, MisconfigurationException) or text.startswith("Early stopping"):
            message = one_line(error)
        else:
            raise
        raise RecipeError(message) from error


@_explaining_failures()
def run_experiment(config: Config, overrides: Sequence[str], defaults: Config) -> dict[str, Any]:
    """Check all that can be checked, only then write to the run folder, and return the summary.

    `defaults` has the keys that the config in a checkpoint of this run may lack.
    """
    run, settings = RunSettings.read(config), TrainerSettings.read(config)
    hardware = choose_hardware(settings)
    folder = RunFolder(run.run_dir)
    is_first_process = not launcher_rank()
    must_be_unused = is_first_process and not (run.overwrite or run.resume)
    if must_be_unused:
        folder.check_unused()  # Before the data is read, which can take a while.

    recipe = build_recipe(config)
    recipe.check_split(hardware.devices * settings.num_nodes * settings.accumulate_grad_batches)
    Optimization(config["optim"], recipe.model.parameters())

    with ExitStack() as stack:
        steps_done = 0
        if run.resume:
            if is_first_process:
                stack.enter_context(folder.locked())
            steps_done, result = _prepare_resume(recipe, folder, defaults, is_first_process)
            if result is not None:
                return result
        worker = (_fit_in_worker, config, hardware, steps_done)
        stack.enter_context(process_group(hardware.devices, *worker))
        stack.enter_context(_quiet_lightning())
        trainer, summary = build_trainer(recipe, hardware, steps_done)
        if is_first_process:
            if not run.resume:
                stack.enter_context(folder.locked())
            if must_be_unused:
                folder.check_unused()
            if steps_done == 0:
                folder.clear()
            folder.write_settings(config, overrides)
        _fit(trainer, recipe, steps_done)
    if is_first_process:
        print(describe_result(summary.values, folder))
    return summary.values


def build_recipe(config: Config) -> Recipe:
    kind = load_class("recipe", config.get("recipe"), Recipe)
    known = [field.name for field in dataclasses.fields(RunSettings)]
    known += ["optim", "schedule", "trainer", "callbacks", "loggers", *kind.sections]
    for key in config.keys() - known:
        setting = next(iter(flatten({key: config[key]})), key)
        raise RecipeError(unknown_key(setting, flatten({k: config.get(k) for k in known})))
    return cast(Recipe, kind(config))


def _prepare_resume(
    recipe: Recipe, folder: RunFolder, defaults: Config, is_first_process: bool
) -> tuple[int, dict[str, Any] | None]:
    """The number of steps to skip, and the summary if none is left to do."""
    steps, result, notes = 0, None, ["the run has no checkpoint, so it starts again"]
    if folder.checkpoint.exists():
        checkpoint = read_checkpoint(folder.checkpoint)
        changes = check_resume(recipe, checkpoint, defaults)
        steps, summary = checkpoint["global_step"], checkpoint["callbacks"][Summary.state_key]
        read_history(folder.metrics, steps)
        notes = [f"resuming after step {steps}", *(f"changing {change}" for change in changes)]
        if summary["status"] == "completed" and not changes:
            result = summary
            notes = ["the run is already complete", describe_result(summary, folder)]
            if is_first_process:  # A kill may have come between the checkpoint and its summary.
                folder.write_summary(summary)
    if is_first_process:
        print("\n".join(notes))
    return steps, result


def _fit_in_worker(config: Config, hardware: Hardware, steps_done: int) -> None:
    recipe = build_recipe(config)
    with _quiet_lightning():
        _fit(build_trainer(recipe, hardware, steps_done)[0], recipe, steps_done)


def _fit(trainer: Trainer, recipe: Recipe, steps_done: int) -> None:
    run, folder = recipe.run_settings, RunFolder(recipe.run_settings.run_dir)
    datamodule = recipe.datamodule if isinstance(recipe.datamodule, LightningDataModule) else None
    source: Any = datamodule or recipe
    loader = source.train_dataloader
    source.train_dataloader = lambda: replayed(loader(), trainer, run.seed)
    checkpoint = folder.checkpoint.absolute() if steps_done else None
    deterministic = recipe.trainer_settings.deterministic
    with _determinism(deterministic), restoring_signal_handlers(), naming(folder.path):
        for logger in trainer.loggers if not steps_done else ():
            logger.log_hyperparams(recipe.config)
        trainer.fit(recipe, datamodule=datamodule, ckpt_path=checkpoint, weights_only=True)
    if trainer.global_step == steps_done:
        raise RecipeError("a callback or trainer.max_time ended the run before it took a step")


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
    """Its tips and banners are about choices that the recipe has made."""
    # Not their parent: the profiler and the model summary report through it too.
    names = [f"lightning.{name}.utilities.rank_zero" for name in ("pytorch", "fabric")]
    names += ["lightning.fabric.utilities.distributed", "lightning.pytorch.accelerators.cuda"]
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", message=".*LeafSpec.*")
            warnings.filterwarnings("ignore", message=".*overridden `on_before_batch_transfer`")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
