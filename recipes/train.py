"""`fusezoo-train`: the command line. Importing it does not import torch, so typos fail fast."""

import io
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fusezoo.recipes.errors import DivergedError, RecipeError, StoppedError, one_line
from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.overrides import explain, key_of, merge_overrides, prepare_arguments
from fusezoo.recipes.run.stored_config import resumed_config
from fusezoo.recipes.settings import Config, RunSettings, flatten, resolved

_CONFIGS = "fusezoo.configs"
_THIS_CALL = ("run_dir", "resume", "overwrite")  # These say nothing of the run itself.
_FULL_ERROR = "HYDRA_FULL_ERROR"
_INPUT_ERRORS = (RecipeError, HydraException, OmegaConfBaseException, OSError)


def main() -> None:
    """Exit with 0 when done, 1 on divergence, 2 on unusable input, 128 + n on signal n."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The sample may hold any character.
    arguments, wants_traceback = sys.argv, os.environ.get(_FULL_ERROR) == "1"
    expected = () if wants_traceback else _INPUT_ERRORS
    failures: dict[str, int] = {}

    def report(error: BaseException) -> None:
        is_hydras = isinstance(error, HydraException | OmegaConfBaseException)
        message = explain(error, _known_keys) if is_hydras else one_line(error) or "interrupted"
        if message not in failures:  # Every run of a sweep may have the same fault.
            print(f"fusezoo-train: {message}", file=sys.stderr)
        code = 130 if isinstance(error, KeyboardInterrupt) else RecipeError.exit_code
        failures[message] = getattr(error, "exit_code", code)

    @hydra.main(f"pkg://{_CONFIGS}", "train", version_base="1.3")
    def run_job(config: DictConfig) -> None:
        try:
            _run_job(config)
        except expected as error:
            report(error)

    sys.argv = [arguments[0], *prepare_arguments(arguments[1:])]
    os.environ[_FULL_ERROR] = "1"  # Makes Hydra raise errors instead of printing them.
    try:
        run_job()
    except (StoppedError, KeyboardInterrupt) as stop:
        report(stop)
    except expected as error:
        report(error)
    finally:
        sys.argv = arguments
        if not wants_traceback:
            del os.environ[_FULL_ERROR]
    if failures:
        sys.exit(max(failures.values()))


def compose(*overrides: str) -> Config:
    """The config that `fusezoo-train` would run with these arguments."""
    with hydra.initialize_config_module(_CONFIGS, version_base="1.3"):
        return resolved(hydra.compose("train", list(overrides)))


def _known_keys() -> list[str]:
    """The keys of the experiment and optimizer on the command line, to suggest one for a typo."""
    groups = ("experiment", "optim", "trainer", "data")
    chosen = [argument for argument in sys.argv[1:] if key_of(argument) in groups]
    try:
        return [*flatten(compose(*(choice.partition(",")[0] for choice in chosen))), *groups]
    except HydraException:
        return [*flatten(compose()), *groups]


def _run_job(composed: DictConfig) -> None:
    job = HydraConfig.get()
    config, overrides = resolved(composed), list(job.overrides.task)
    run = RunSettings.read(config)
    in_sweep = job.mode == RunMode.MULTIRUN
    folder = RunFolder(run.run_dir)
    if in_sweep:
        folder = RunFolder(Path(job.sweep.dir, _job_name(overrides) or str(job.job.num)))

    completed = config
    if run.resume and folder.holds_run():
        earlier = folder.read_overrides()
        completed, config = _stored_and_changed(folder, earlier, overrides)
        config |= {key: getattr(run, key) for key in _THIS_CALL}
        overrides = merge_overrides(earlier, overrides)
    elif run.resume and in_sweep:  # The sweep was stopped before it came to this run.
        config["resume"] = False
    elif run.resume:
        raise RecipeError(f"resume=true, but run_dir {folder.path} holds no run")
    config["run_dir"] = str(folder.path)

    from fusezoo.recipes.run.launch import run_experiment

    lasting = [o for o in overrides if key_of(o) not in _THIS_CALL]
    try:
        run_experiment(config, lasting, completed)
    except StoppedError as error:
        again = "the same command and" if in_sweep else f"run_dir={shlex.quote(run.run_dir)}"
        error.args = (f"{error}; continue with {again} resume=true",)
        raise
    except DivergedError as error:
        raise DivergedError(f"{folder.path}: {error}") from None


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
    return resumed_config(
        stored, earlier, given, lambda o: cast(Config, OmegaConf.to_container(composed(o)))
    )


def _job_name(overrides: Sequence[str]) -> str:
    """The swept values, such as `layers-fused_seed-1`. An `=` in a path would need quoting."""
    sweep = [argument for argument in sys.argv[1:] if "=" in argument and argument[0] != "-"]
    parsed = OverridesParser.create().parse_overrides(sweep)
    swept = {override.key_or_group for override in parsed if override.is_sweep_override()}
    parts = [f"{key_of(o)}-{o.partition('=')[2]}" for o in overrides if key_of(o) in swept]
    return "_".join(re.sub(r"[^\w.+-]+", "-", part).strip("-") for part in parts)


if __name__ == "__main__":
    main()
