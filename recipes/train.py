"""`fusezoo-train`: the command line. Importing it does not import torch, so typos fail fast."""

import math
import os
import platform
import shlex
import sys
from collections.abc import Sequence
from typing import cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fusezoo.compare.errors import UnusableInput
from fusezoo.recipes.errors import DivergedError, RecipeError, ReportedError, StoppedError, one_line
from fusezoo.recipes.program import prepare_program
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.overrides import explain, key_of, merge_overrides, prepare_arguments
from fusezoo.recipes.run.stored_config import resumed_config
from fusezoo.recipes.run.sweep import job_folder
from fusezoo.recipes.settings import Config, RunSettings, flatten, literal, resolved

_CONFIGS = "fusezoo.configs"
_THIS_CALL = ("run_dir", "resume", "overwrite")  # These say nothing of the run itself.
_FULL_ERROR = "HYDRA_FULL_ERROR"
_INPUT_ERRORS = (RecipeError, UnusableInput, HydraException, OmegaConfBaseException, OSError)
_OBJECTIVES = ("val_loss", "energy", "train_loss")


def main() -> None:
    """Exit with 0 when done, 1 on divergence, 2 on unusable input, 128 + n on signal n."""
    typed, wants_traceback = sys.argv, os.environ.get(_FULL_ERROR) == "1"
    arguments = prepare_arguments(typed[1:])
    expected = () if wants_traceback else _INPUT_ERRORS
    ends_program: tuple[type[BaseException], ...] = (StoppedError, KeyboardInterrupt, *expected)
    origin = _this_process()
    failures: dict[str, int] = {}

    def report(error: BaseException) -> int:
        is_hydras = isinstance(error, HydraException | OmegaConfBaseException)
        message = explain(error, _known_keys) if is_hydras else one_line(error) or "interrupted"
        if message not in failures:  # Every run of a sweep may have the same fault.
            print(f"fusezoo-train: {message}", file=sys.stderr)
        code = 130 if isinstance(error, KeyboardInterrupt) else RecipeError.exit_code
        failures[message] = getattr(error, "exit_code", code)
        return failures[message]

    @hydra.main(f"pkg://{_CONFIGS}", "train", version_base="1.3")
    def run_job(config: DictConfig) -> float:
        """What a sweeper minimises."""
        is_elsewhere = _this_process() != origin  # A launcher's process has a copy of `failures`.
        ends_job = (*expected, StoppedError) if is_elsewhere else expected
        try:
            return _run_job(config, arguments)
        except ends_job as error:
            code = report(error)
        if is_elsewhere:
            raise ReportedError(code)
        return math.inf

    sys.argv = [typed[0], *arguments]
    os.environ[_FULL_ERROR] = "1"  # Makes Hydra raise errors instead of printing them.
    try:
        run_job()
    except ReportedError as error:
        failures[""] = error.exit_code
    except ends_program as error:
        report(error)
    except ValueError as error:  # Hydra's for `optim=3`.
        if not str(error).startswith("Config group override"):
            raise
        report(RecipeError(f"a group, such as model or optim, takes an option's name: {error}"))
    finally:
        sys.argv = typed
        if not wants_traceback:
            del os.environ[_FULL_ERROR]
    if failures:
        sys.exit(max(failures.values()))


def _this_process() -> tuple[str, int]:
    return platform.node(), os.getpid()


def compose(*overrides: str) -> Config:
    """The config that `fusezoo-train` would run with these arguments."""
    with hydra.initialize_config_module(_CONFIGS, version_base="1.3"):
        return resolved(hydra.compose("train", list(overrides)))


def _known_keys() -> list[str]:
    """The keys of the experiment and optimizer on the command line, to suggest one for a typo."""
    groups = ("experiment", "model", "optim", "trainer", "data")
    chosen = [argument for argument in sys.argv[1:] if key_of(argument) in groups]
    try:
        return [*flatten(compose(*(choice.partition(",")[0] for choice in chosen))), *groups]
    except HydraException:
        return [*flatten(compose()), *groups]


def _run_job(composed: DictConfig, arguments: Sequence[str]) -> float:
    job = HydraConfig.get()
    os.chdir(job.runtime.cwd)  # Paths start where they were typed, even with `hydra.job.chdir`.
    prepare_program()
    in_sweep = job.mode == RunMode.MULTIRUN
    if in_sweep:
        composed.run_dir = literal(str(job_folder(job, arguments).path))
    config, overrides = resolved(composed), list(job.overrides.task)
    may_start = str(config.get("resume")).lower() == "auto"
    run = RunSettings.read(config | {"resume": True} if may_start else config)
    folder = RunFolder(run.run_dir)

    completed, resumes = config, run.resume and folder.holds_run()
    if resumes:
        earlier = folder.read_overrides()
        given = [override for override in overrides if key_of(override) not in _THIS_CALL]
        completed, config = _stored_and_changed(folder, earlier, given)
        overrides = merge_overrides(earlier, overrides)
    elif run.resume and not (may_start or in_sweep):  # A sweep may not have come to this run yet.
        raise RecipeError(f"resume=true, but run_dir {folder.path} holds no run")
    elif may_start and not in_sweep:
        print(f"starting a new run, which resume=auto continues given run_dir={folder.path}")
    config |= {"run_dir": str(folder.path), "resume": resumes, "overwrite": run.overwrite}

    from fusezoo.recipes.run.launch import run_experiment

    lasting = [o for o in overrides if key_of(o) not in _THIS_CALL]
    try:
        summary = run_experiment(config, lasting, completed)
    except StoppedError as error:
        again = "the same command and" if in_sweep else f"run_dir={shlex.quote(run.run_dir)}"
        error.args = (f"{error}; continue with {again} resume=true",)
        raise
    except DivergedError as error:
        raise DivergedError(f"{folder.path}: {error}") from None
    return next((float(summary[key]) for key in _OBJECTIVES if key in summary), math.inf)


def _stored_and_changed(
    folder: RunFolder, earlier: Sequence[str], given: Sequence[str]
) -> tuple[Config, Config]:
    def composed(overrides: Sequence[str]) -> DictConfig:
        return hydra.compose(HydraConfig.get().job.config_name, list(overrides))

    stored = folder.read_config()
    if stored is None and folder.checkpoint.exists():
        from fusezoo.recipes.run.checkpoint import read_checkpoint

        stored = read_checkpoint(folder.checkpoint)["hyper_parameters"]["config"]
    elif stored is None:  # It has neither trained nor left a config.
        stored = resolved(composed(earlier))
    stored["run_dir"] = str(folder.path)  # For `${run_dir}`, in a folder that has moved.
    return resumed_config(
        stored, earlier, given, lambda o: cast(Config, OmegaConf.to_container(composed(o)))
    )


if __name__ == "__main__":
    main()
