"""Gives a module copies of its methods, in whose private globals a rotation runs the kernel.

A method that is itself a rotation is overridden.
"""

import functools
import inspect
import re
from collections.abc import Hashable
from dataclasses import dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, cast

from torch import nn

from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._swap.blocks.decorators import copy_of, layers_of, rewrap
from fusezoo.layers._swap.blocks.joins import is_unobserved
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Fusion, Match, Method
from fusezoo.layers._swap.retype import has_body, stock_of
from fusezoo.layers._swap.rotation.forms import Forms, Signature, replacement
from fusezoo.layers._swap.rotation.probe import find_forms
from fusezoo.layers._swap.rotation.purity import (
    instructions_of,
    is_method,
    require_pure,
    require_pure_method,
)
from fusezoo.layers._swap.rules import match_rule
from fusezoo.layers._swap.source import Code, Source

# A name never decides a swap, only whether a function that is left is worth a line in the report.
_NOTABLE = re.compile("rotary|(?<![a-z])rope", re.IGNORECASE)
_FINDINGS: dict[Hashable, tuple[Signature, Forms] | None] = {}
_REPLACEMENTS: dict[Hashable, Method] = {}


@dataclass(frozen=True)
class Rotation(Fusion):
    # For each method, its globals that are replaced.
    methods: tuple[tuple[str, tuple[tuple[str, Method], ...]], ...]
    assumptions: Code
    # The methods that are rotations, each with the kernel's attempt at it.
    overrides: tuple[tuple[str, Method], ...]

    kind = "rotation"
    is_body = True

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Method]:
        hold = self.assumptions.function()
        copies = {name: _fused(stock, name, dict(new), hold) for name, new in self.methods}
        return copies | {name: _override(stock, name, new, hold) for name, new in self.overrides}


def _override(stock: type[nn.Module], name: str, attempt: Method, hold: Method) -> Any:
    def fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        holds = as_in_forward(hold(module), module, "assumptions")
        output = attempt(*args, **kwargs) if holds else None
        return getattr(stock, name)(module, *args, **kwargs) if output is None else output

    def fused_static(*args: Any, **kwargs: Any) -> Any:
        holds = as_in_forward(hold(None), stock, "assumptions")  # type: ignore[arg-type]
        output = attempt(*args, **kwargs) if holds else None
        return getattr(stock, name)(*args, **kwargs) if output is None else output

    is_static = isinstance(inspect.getattr_static(stock, name), staticmethod)
    return staticmethod(fused_static) if is_static else fused


def _fused(stock: type[nn.Module], name: str, new: dict[str, Method], hold: Method) -> Method:
    function = layers_of(getattr(stock, name))[-1]
    # Given a `__name__`, torch.compile would look each global up in the module of that name.
    names = _globals_of(function) | new | {"__builtins__": cast(Any, function).__builtins__}
    run = rewrap(getattr(stock, name), copy_of(function, names=names))

    def fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if as_in_forward(hold(module), module, "assumptions"):
            return run(module, *args, **kwargs)
        return getattr(stock, name)(module, *args, **kwargs)

    return fused


def match_rotation(module: nn.Module) -> Match | None:
    stock = stock_of(module)
    if has_body(module) or stock.__module__.startswith(("torch.", "fusezoo.layers.")):
        return None
    source, methods, reasons = Source("self"), [], []
    reached, overrides = _methods_of(stock), []
    attributes = (name for method in reached.values() for name in _names_in(method.__code__)[0])
    for name in dict.fromkeys(("forward", *attributes)):
        try:
            if attempt := _attempt_at(stock, name, source):
                overrides.append((name, attempt))
        except UnsuitableError as reason:
            reasons += [f"its {name} {reason}"] if _NOTABLE.search(name) else []
    left = []  # of the global functions
    for name, function in reached.items():
        new = []
        for helper, value in _globals_of(function).items():
            try:
                if fused := _replacement_of(value, module, source):
                    new.append((helper, fused))
            except UnsuitableError as reason:
                left += [f"its {helper} {reason}"] if _NOTABLE.search(helper) else []
        if new:
            methods.append((name, tuple(new)))
            source.assume_same(f"{source.name(stock)}.{name}", getattr(stock, name))
            source.assume_same(f"{source.name(function)}.__code__", function.__code__)
            for key, value in _globals_of(function).items():
                source.assume_same(source.global_of(function, key), value)
    if not (methods or overrides):
        if left or reasons:
            raise UnsuitableError([*left, *reasons][0])
        return None
    match_rule(stock)  # which raises if the class is opted out
    rotation = Rotation(tuple(methods), source.assumptions(), tuple(overrides))
    return Match((rotation,), ", but ".join(["rotary", *left[:1]]))


def _methods_of(stock: type[nn.Module]) -> dict[str, FunctionType]:
    """`forward` and the methods that it leads to, less their decorators, if a copy would do."""
    found, names = {}, ["forward"]
    for name in names:
        method = inspect.getattr_static(stock, name, None)
        if not inspect.isfunction(method) or method is getattr(nn.Module, name, None):
            continue
        try:
            function = layers_of(method)[-1]
        except UnsuitableError:
            continue
        attributes, _, needs_own_globals = _names_in(function.__code__)
        names += [other for other in attributes if other not in names]
        if not needs_own_globals:
            found[name] = function
    return found


@functools.cache
def _names_in(code: CodeType) -> tuple[list[str], list[str], bool]:
    """The attributes and the globals that it reads, and whether a copy of those would not do."""
    instructions = list(instructions_of(code))
    attributes, names = (
        list(dict.fromkeys(i.argval for i in instructions if i.opname in operations))
        for operations in (("LOAD_ATTR", "LOAD_METHOD"), ("LOAD_GLOBAL",))
    )
    writes = any(i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME") for i in instructions)
    return (
        attributes,
        names,
        writes or not {"globals", "eval", "exec", "__name__"}.isdisjoint(names),
    )


def _globals_of(function: FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _names_in(function.__code__)[1] if name in scope}


def _replacement_of(value: Any, module: nn.Module, source: Source) -> Method | None:
    if isinstance(value, type) or not callable(value):
        return None
    function = _hub_function(value) or value
    if not inspect.isfunction(function):
        raise UnsuitableError("is not a Python function")
    makeup = require_pure(function, Source("self"))
    found = _forms_of(function, makeup)
    require_pure(function, source)
    if function is not value:
        _assume_no_hub_kernel(value, module, source)
    return _REPLACEMENTS.setdefault((function, makeup), replacement(function, *found))


def _attempt_at(stock: type[nn.Module], name: str, source: Source) -> Method | None:
    """It takes the method's arguments without the module, and gives None where it cannot serve."""
    if not is_method(stock, name):
        return None
    makeup = require_pure_method(stock, name, Source("self"))
    # It has the methods and none of the settings, so a probe can neither read nor change those.
    bare = SimpleNamespace()
    for key in dir(stock):
        if is_method(stock, key):
            setattr(bare, key, inspect.getattr_static(stock, key).__get__(bare))
    found = _forms_of(getattr(bare, name), makeup)
    require_pure_method(stock, name, source)
    return _REPLACEMENTS.setdefault(makeup, replacement(lambda *_, **__: None, *found))


def _forms_of(function: Method, makeup: Hashable) -> tuple[Signature, Forms]:
    if makeup not in _FINDINGS:
        _FINDINGS[makeup] = find_forms(function)
    if (found := _FINDINGS[makeup]) is None:
        raise UnsuitableError("is not a rotation in a form that the kernel has")
    return found


def _hub_function(value: Any) -> Any:
    """Where the `kernels` library is installed, transformers has it wrap a function in a module."""
    forward = type(value).forward if isinstance(value, nn.Module) else None
    if not (inspect.isfunction(forward) and forward.__module__.startswith("kernels.")):
        return None
    return inspect.getclosurevars(forward).nonlocals.get("func")


def _assume_no_hub_kernel(wrapper: nn.Module, module: nn.Module, source: Source) -> None:
    """The wrapper hands a call to the module's own instance, which `kernelize` would patch."""
    instances = {source.name(wrapper): wrapper}
    for key, instance in vars(module).get("_kernel_funcs", {}).items():
        if type(instance) is type(wrapper):
            instances[f"self._kernel_funcs[{key!r}]"] = instance
    for path, instance in instances.items():
        if "forward" in vars(instance):
            raise UnsuitableError("already runs a kernel from the Hub")
        source.assume(f"{source.name(is_unobserved)}({path}, {source.name(type(wrapper).forward)})")
