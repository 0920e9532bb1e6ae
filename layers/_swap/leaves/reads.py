"""Finds every setting that a leaf's forward could read. A probe holds only while they stay.

It follows the names in the code from the module, from globals and from closures, through configs,
classes and helper functions. A name that is followed in vain costs one comparison a call.
"""

import functools
import inspect
import keyword
import sys
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.retype import stock_of
from fusezoo.layers._swap.source import Code, Source, is_constant

_MAX_VALUES = 200
_LIBRARIES = {"torch", "numpy", "fusezoo", *sys.stdlib_module_names}
# Probes run in both modes, and torch's own methods are not settings.
_OF_EVERY_MODULE = set(dir(nn.Module()))
_ABSENT = object()
# Each name in the code, and whether it is a string, which may reach `getattr` or a dictionary.
Names = dict[str, bool]


def assumptions_of(module: nn.Module, tensors: Collection[str]) -> Code:
    """`tensors` names the module's weights, which may change."""
    names: Names = {}
    while True:
        reader = _Reader(module, tensors, names)
        reader.function(f"{reader.source.name(stock_of(module))}.forward", stock_of(module).forward)
        reader.module()
        if reader.found == names:
            return reader.source.assumptions()
        names = reader.found


def _is_library(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[tuple[str, bool]]:
    yield from ((name, False) for name in code.co_names)
    for item in code.co_consts:
        if isinstance(item, str):
            yield item, True
        elif isinstance(item, CodeType):
            yield from _names_in(item)


def _cell_reader(content: Any = None) -> Any:
    return lambda: content


@functools.cache
def _closure_readers(function: FunctionType) -> list[Any]:
    """torch.compile can follow a cell only as the closure of a function."""
    code = _cell_reader().__code__
    return [FunctionType(code, globals(), closure=(cell,)) for cell in function.__closure__ or ()]


class _Reader:
    def __init__(self, module: nn.Module, tensors: Collection[str], names: Names) -> None:
        self.root, self.tensors = module, tensors
        self.names, self.found = names, dict(names)
        self.source = Source("self")
        self.seen: dict[int, Any] = {}
        self.paths: dict[int, str] = {}  # the first by which each object was reached

    def module(self) -> None:
        stock = stock_of(self.root)
        if "super" in self.names:
            for base in stock.__mro__[1:]:
                if base not in nn.Module.__mro__:
                    self.attributes(self.source.name(base), base, set(dir(base)) - set(vars(base)))
        self.attributes("self", self.root, {*self.tensors, *_OF_EVERY_MODULE})

    def attributes(self, path: str, owner: Any, skipped: Collection[str] = ()) -> None:
        cls = stock_of(owner) if owner is self.root else type(owner)
        for name, is_string in self.names.items():
            is_attribute = name.isidentifier() and not keyword.iskeyword(name)
            if name in skipped or name.startswith("__") or not is_attribute:
                continue
            member = inspect.getattr_static(cls, name, None)
            if isinstance(member, property):
                self.function(f"type({path}).{name}.fget", member.fget)
            elif (value := getattr(owner, name, _ABSENT)) is not _ABSENT:
                self.value(f"{path}.{name}", value)
            elif is_string and {"getattr", "hasattr", "vars", "__dict__"}.intersection(self.names):
                self.source.assume(f"not hasattr({path}, {name!r})")

    def function(self, path: str, function: Any) -> None:
        if not inspect.isfunction(function):
            self.source.assume_same(path, function)
            return
        self.source.assume_function(path, function)
        if not self._is_new(function):
            return
        names = set()
        for name, is_string in _names_in(function.__code__):
            names.add(name)
            self.found[name] = is_string or self.found.get(name, False)
        if not _is_library(function.__globals__.get("__name__")):
            for name in sorted(names & function.__globals__.keys()):
                if not _is_library_object(value := function.__globals__[name]):
                    self.value(self.source.global_of(function, name), value)
        for name, read in zip(
            function.__code__.co_freevars, _closure_readers(function), strict=True
        ):
            if name != "__class__":
                self.value(f"{self.source.name(read)}()", read())
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not is_constant(default):
                self.value(self.source.name(default), default)

    def value(self, path: str, value: Any) -> None:
        source = self.source
        if value is self.root:
            source.assume(f"{path} is self")
        elif is_constant(value):
            source.assume_same(path, value)
            self.found |= {value: True} if isinstance(value, str) else {}
        elif isinstance(value, Tensor) or hasattr(type(value), "__array__"):
            raise UnsuitableError("it reads a tensor or an array that is not its own")
        elif inspect.isfunction(value):
            self.function(path, value)
        elif isinstance(value, ModuleType | type) or inspect.isbuiltin(value):
            source.assume_same(path, value)
            if not _is_library_object(value) and self._is_new(value):
                self.attributes(source.name(value), value)
        elif isinstance(value, MethodType):
            self.value(f"{path}.__func__", value.__func__)
            if value.__self__ is not self.root:
                self.value(f"{path}.__self__", value.__self__)
        else:
            source.assume_same(f"type({path})", type(value))
            if self._is_new(value):
                self.paths[id(value)] = path
                self.contents(path, value)
            elif id(value) in self.paths:
                source.assume(f"{path} is {self.paths[id(value)]}")

    def contents(self, path: str, value: Any) -> None:
        if isinstance(value, functools.partial):
            for part in ("func", "args", "keywords"):
                self.value(f"{path}.{part}", getattr(value, part))
        elif isinstance(value, Mapping | list | tuple):
            self.source.assume(f"len({path}) == {len(value)}")
            keys = list(value if isinstance(value, Mapping) else range(len(value)))
            if len(keys) > 8:
                keys = [key for key in keys if key in self.names or not isinstance(key, str)]
            for key in keys:
                self.value(f"{path}[{self.source.name(key)}]", value[key])
        elif isinstance(value, set | frozenset):
            self.source.assume(f"{path} == {{*{self.source.name(tuple(value))}}}")
        else:
            is_module = isinstance(value, nn.Module)
            if callable(value):
                method = "forward" if is_module else "__call__"
                self.function(f"type({path}).{method}", getattr(type(value), method))
            self.attributes(path, value, _OF_EVERY_MODULE if is_module else ())

    def _is_new(self, value: Any) -> bool:
        if len(self.seen) > _MAX_VALUES:
            raise UnsuitableError("it reads too many objects to watch")
        is_new = id(value) not in self.seen
        self.seen[id(value)] = value
        return is_new


def _is_library_object(value: Any) -> bool:
    """A library's module, class or function, whose behaviour is taken as fixed."""
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    is_code = isinstance(value, type) or inspect.isroutine(value)
    return is_code and _is_library(getattr(value, "__module__", None) or "builtins")
