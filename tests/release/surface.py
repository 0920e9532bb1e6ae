"""Describes the public functions and classes in plain data."""

import inspect
from importlib import import_module

PACKAGES = ("fusezoo.ops", "fusezoo.layers", "fusezoo.optim", "fusezoo.autograd")
DOCUMENTED = (
    "fusezoo.recipes.callbacks.SwapLayers",
    "fusezoo.recipes.evidence.RunEvidence",
    "fusezoo.recipes.gpt.model.GPT",
    "fusezoo.recipes.gpt.model.GPTSettings",
    "fusezoo.recipes.recipe.Recipe",
)


def parameters(function):
    """`[name, kind, default]` for each. A default is its repr, or None when there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _spell(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _spell(value):
    return value.__name__ if callable(value) else repr(value)


def signatures():
    """The parameters of each public name and of its methods; None for any other attribute."""
    names = [f"{package}.{n}" for package in PACKAGES for n in import_module(package).__all__]
    found = {}
    for name in (*names, *DOCUMENTED):
        module, _, attribute = name.rpartition(".")
        value = getattr(import_module(module), attribute)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        found[name] = None if is_error else parameters(value)
        for cls in getattr(value, "__mro__", ()):
            members = vars(cls) if cls.__module__.startswith("fusezoo") else {}
            for key in (key for key in members if not key.startswith("_")):
                member = getattr(value, key)
                found[f"{name}:{key}"] = parameters(member) if inspect.isfunction(member) else None
    return found
