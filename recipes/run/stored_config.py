"""The config of a resumed run: what it stored, defaults for what that lacks, and what is given now.

Today's YAML is asked only for defaults, so a changed default cannot change a run.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from fusezoo.recipes.errors import RecipeError
from fusezoo.recipes.run.overrides import key_of, merge_overrides
from fusezoo.recipes.settings import Config, flatten, literal, resolved

Compose = Callable[[Sequence[str]], Config]
"""Gives the config for some overrides, with its interpolations left as they are."""

_REMOVED = object()
# For a run from before these keys, where the default of a new run would change what it does.
_AS_BEFORE = {"data.field": None, "model.attention_masks": "torch"}


def with_defaults(config: Config, defaults: Config, prefix: str = "") -> Config:
    target = defaults.get("_target_")
    if config.get("_target_", target) != target:  # Those of another class do not fit.
        return config
    completed = dict(config)
    for key, default in defaults.items():
        if key not in config:
            completed[key] = _AS_BEFORE.get(prefix + key, default)
        elif isinstance(config[key], dict) and isinstance(default, dict):
            completed[key] = with_defaults(config[key], default, f"{prefix}{key}.")
    return completed


def resumed_config(
    stored: Config, earlier: Sequence[str], given: Sequence[str], compose: Compose
) -> tuple[Config, Config]:
    """The stored config as it is completed by defaults, and as it is then changed by `given`.

    `earlier` holds the overrides that the run has had so far. Hydra must be running.
    """
    named = _settings_in(earlier)
    chosen = list(filter(_is_choice, earlier))
    choices = _those_left(chosen, compose)
    if "recipe" not in named and compose(choices).get("recipe") != stored.get("recipe"):
        # The experiment was the user's own, and is unlike the one that would stand in for it.
        choices = _those_left(merge_overrides(choices, ["~experiment"])[::-1], compose)
    defaults = compose(choices)

    changes = {}
    if new := [choice for choice in given if _is_choice(choice) and choice not in chosen]:
        if choices != chosen:
            raise RecipeError(
                f"cannot tell what {new[0]} would change without the configs that the run was "
                "started from; add its --config-dir, or give single settings"
            )
        before, after = flatten(defaults), flatten(compose(merge_overrides(chosen, new)))
        for key in before | after:
            if key not in named and before.get(key, _REMOVED) != after.get(key, _REMOVED):
                changes[key] = after.get(key, _REMOVED)

    removed = {key: value for key, value in named.items() if value is _REMOVED}
    completed = _changed(with_defaults(literal(stored), defaults), removed)
    return completed, _changed(literal(completed), changes | _settings_in(given))


def _is_choice(override: str) -> bool:
    """Whether it names a group, as `optim=adamw` does, and not a value."""
    group = key_of(override).partition("@")[0]
    return bool(GlobalHydra.instance().config_loader().get_group_options(group))


def _those_left(choices: Sequence[str], compose: Compose) -> list[str]:
    """A run may have been started with configs from a folder that is not on the path now."""
    kept: list[str] = []
    for choice in choices:
        with suppress(HydraException):
            compose([*kept, choice])
            kept.append(choice)
    return kept


def _settings_in(overrides: Sequence[str]) -> dict[str, Any]:
    values = [override for override in overrides if not _is_choice(override)]
    settings: dict[str, Any] = {}
    for parsed in OverridesParser.create().parse_overrides(values):
        settings |= flatten(
            {parsed.key_or_group: _REMOVED if parsed.is_delete() else parsed.value()}
        )
    return settings


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    tree = OmegaConf.create(config)
    for key, value in changes.items():
        parent, _, leaf = key.rpartition(".")
        if value is not _REMOVED:
            OmegaConf.update(tree, key, value, merge=False)
        elif (section := OmegaConf.select(tree, parent)) is not None:
            section.pop(leaf, None)
    return resolved(tree)
