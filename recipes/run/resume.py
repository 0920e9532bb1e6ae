"""Decides whether a run may continue under the settings it is given now."""

from fnmatch import fnmatchcase
from typing import Any

from fusezoo.recipes.errors import RecipeError
from fusezoo.recipes.recipe import Recipe
from fusezoo.recipes.run.stored_config import with_defaults
from fusezoo.recipes.settings import Config, TrainerSettings, flatten

_BOOKKEEPING = ("run_dir", "resume", "overwrite")
# Each of these takes effect from the next step on. Any other change is refused.
_APPLIED = (
    "layers",
    "compile",
    "tensorboard",
    "schedule.*",
    "optim.lr",
    "optim.momentum",
    "optim.nesterov",
    "optim.betas",
    "optim.eps",
    "optim.weight_decay",
    "optim.max_grad_norm",
    "trainer.*",
    "callbacks*",
    "loggers*",
)
_FIXED = ("trainer.precision", "trainer.accumulate_grad_batches")


def check_resume(recipe: Recipe, checkpoint: dict[str, Any], defaults: Config) -> list[str]:
    """Describe each changed setting that will be applied; raise for any that cannot be."""
    before = _comparable(with_defaults(checkpoint["hyper_parameters"]["config"], defaults))
    now = _comparable(recipe.config)
    changes = {
        key: f"{key} from {before.get(key)} to {now.get(key)}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and key not in _BOOKKEEPING
    }
    allowed = (*_APPLIED, *recipe.resumable)
    refused = [
        text
        for key, text in changes.items()
        if key in _FIXED or not any(fnmatchcase(key, pattern) for pattern in allowed)
    ]
    if refused:
        raise RecipeError(f"a resumed run cannot change {', '.join(refused)}; use a new run_dir")
    if checkpoint["data_digest"] != recipe.data_digest:
        raise RecipeError("the data is not what this run was trained on; use a new run_dir")

    steps, max_steps = checkpoint["global_step"], recipe.trainer_settings.max_steps
    if steps > max_steps or (steps == max_steps and changes):
        raise RecipeError(
            f"the run has done {steps} steps; to go on with other settings, "
            f"trainer.max_steps must be above that, got {max_steps}"
        )
    return list(changes.values())


def _comparable(config: Config) -> dict[str, Any]:
    """`precision=32` and `precision=32-true` are the same setting."""
    return flatten(config | {"trainer": config["trainer"] | vars(TrainerSettings.read(config))})
