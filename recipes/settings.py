"""Checks the composed config against typed sections. The defaults are in the YAML files."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fusezoo.recipes.errors import RecipeError, require

Config = dict[str, Any]
Section = TypeVar("Section")

_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed")
_PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def resolved(config: DictConfig) -> Config:
    return cast(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def literal(value: Any) -> Any:
    """A resolved text is final, though it may hold what OmegaConf takes for an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def read_section(kind: type[Section], config: Mapping[str, Any], name: str) -> Section:
    """Fill the dataclass `kind` from `config[name]`, refusing unknown keys and wrong types."""
    values = config.get(name)
    require(isinstance(values, Mapping), name, values, "a group of settings")
    return _read(kind, values, prefix=f"{name}.")


def _read(kind: type[Section], values: Any, prefix: str) -> Section:
    schema = OmegaConf.structured(kind)
    for key, value in values.items():
        if key not in schema.keys():  # noqa: SIM118 (`in` alone skips keys with no value yet)
            if key == "_target_":
                continue
            raise RecipeError(unknown_key(prefix + key, (f"{prefix}{k!s}" for k in schema)))
        try:
            schema[key] = literal(value)
        except OmegaConfBaseException as error:
            raise RecipeError(f"{prefix}{key}: {str(error).splitlines()[0]}") from error
    if missing := sorted(OmegaConf.missing_keys(schema)):
        raise RecipeError(f"{prefix}{missing[0]} needs a value")
    section = OmegaConf.to_object(schema)
    assert isinstance(section, kind)
    return section


def unknown_key(key: str, known: Iterable[str]) -> str:
    known = list(known)
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    close = same_leaf or difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean {close[0]}?" if close else "fusezoo-train --help lists them"
    return f"there is no setting {key}; {hint}"


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of a config by dotted key."""
    leaves: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            leaves.update(flatten(value, f"{prefix}{key}."))
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    require(value in choices, key, value, f"one of {', '.join(choices)}")


def require_counts(section: object, prefix: str, *names: str) -> None:
    for name in names:
        value = getattr(section, name)
        require(value >= 1, f"{prefix}.{name}", value, "at least 1")


def _fields_in(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(kind))
    return {name: values[name] for name in names if name in values}


@dataclass
class RunSettings:
    """The keys at the top of the config."""

    recipe: str
    layers: str
    seed: int
    compile: bool
    tensorboard: bool
    run_dir: str
    resume: bool
    overwrite: bool

    def __post_init__(self) -> None:
        require_choice("layers", self.layers, ("fused", "stock"))
        require(0 <= self.seed < 2**32, "seed", self.seed, "from 0 to 2**32 - 1")
        require(self.run_dir, "run_dir", self.run_dir, "the name of a folder")
        if self.resume and self.overwrite:
            raise RecipeError("resume=true and overwrite=true exclude each other")

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "RunSettings":
        return _read(cls, _fields_in(cls, config), prefix="")


@dataclass
class TrainerSettings:
    """The recipe's own keys under `trainer`. Any other goes to Lightning's Trainer."""

    strategy: str
    accelerator: str
    devices: str
    num_nodes: int
    precision: str
    deterministic: bool
    max_steps: int
    accumulate_grad_batches: int
    validate_every: int
    checkpoint_every: int
    enable_progress_bar: bool

    def __post_init__(self) -> None:
        self.precision = _PRECISION_ALIASES.get(self.precision, self.precision)
        require_choice("trainer.strategy", self.strategy, ("single", "ddp", "fsdp"))
        require_choice(
            "trainer.accelerator", self.accelerator, ("auto", "cpu", "gpu", "cuda", "mps")
        )
        require_choice("trainer.precision", self.precision, _PRECISIONS)
        counted = self.devices.isdecimal() and int(self.devices) >= 1
        require(counted or self.devices == "auto", "trainer.devices", self.devices, "auto or >= 1")
        require_counts(self, "trainer", "num_nodes", "max_steps", "accumulate_grad_batches")
        require_counts(self, "trainer", "validate_every", "checkpoint_every")
        if self.strategy == "single" and (self.num_nodes > 1 or self.devices not in ("auto", "1")):
            raise RecipeError("more than one device or node needs trainer=ddp or trainer=fsdp")
        if self.strategy == "fsdp" and self.precision in ("16-mixed", "64-true"):
            raise RecipeError(f"trainer=fsdp cannot use trainer.precision={self.precision}")

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TrainerSettings":
        values = config.get("trainer")
        require(isinstance(values, Mapping), "trainer", values, "a group of settings")
        return _read(cls, _fields_in(cls, config["trainer"]), prefix="trainer.")
