"""A pytest plugin for machines that lack hypothesis: property tests skip, and their files run."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any
from unittest.mock import MagicMock

import pytest


def _unchanged(*_args: object, **_kwargs: object) -> Callable[[Any], Any]:
    return lambda test: test


_package = MagicMock(__spec__=ModuleSpec("hypothesis", None), __path__=[])
_package.given.return_value = pytest.mark.skip(reason="needs hypothesis")
for _decorator in (_package.settings, _package.example, _package.seed):
    _decorator.side_effect = _unchanged
sys.modules["hypothesis"] = _package
sys.modules["hypothesis.strategies"] = _package.strategies
