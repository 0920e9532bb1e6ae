"""Hydra's `instantiate` for a section of the config, with errors that name the section."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.fabric.utilities.exceptions import MisconfigurationException

from fusezoo.recipes.errors import RecipeError, one_line, require
from fusezoo.recipes.settings import literal

Built = TypeVar("Built")

REFUSALS = (TypeError, ValueError, ImportError, MisconfigurationException)
"""How constructors turn down their arguments."""
_OPTIONAL_PACKAGES = ("transformers",)


class Factory(Generic[Built]):
    """Imports the `_target_` of the section `key` at once, and builds a `kind` when called.

    `default` is the target of a section that names none, as those of 0.1.0 do not.
    """

    def __init__(
        self, key: str, section: Any, kind: type[Built], default: str | None = None
    ) -> None:
        require(isinstance(section, Mapping), key, section, "a group of settings")
        section = {"_target_": default, **section}
        if not section["_target_"]:
            raise RecipeError(f"{key}._target_ must name the class to build")
        self._key, self._target, self._kind = key, section["_target_"], kind
        try:
            self._build: partial[Any] = instantiate(
                literal(section), _partial_=True, _convert_="all"
            )
        except InstantiationException as error:
            raise RecipeError(f"{key}: {self._explain(error)}") from error

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self._build.func).parameters

    def __call__(self, **offered: Any) -> Built:
        """Of `offered`, the target gets what it has a parameter for and the section lacks."""
        wanted = offered.keys() - self._build.keywords.keys()
        try:
            built = self._build(**{name: offered[name] for name in filter(self.takes, wanted)})
        except REFUSALS as error:
            raise RecipeError(f"{self._key}: {one_line(error)}") from error
        expected = f"something that builds a {self._kind.__name__}"
        require(isinstance(built, self._kind), f"{self._key}._target_", self._target, expected)
        assert isinstance(built, self._kind)
        return built

    def _explain(self, error: BaseException) -> str:
        while error.__cause__ is not None:
            error = error.__cause__
        package = error.name if isinstance(error, ModuleNotFoundError) else None
        if package in _OPTIONAL_PACKAGES:
            return f"{self._target} needs a package: pip install {package}"
        return f"cannot load {self._target}: {one_line(error)}"
