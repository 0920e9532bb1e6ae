"""Writes small Python functions: straight-line code is cheap to run, and compilers can read it."""

import enum
import linecache
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

_SCALARS = (bool, int, float, str, type(None), torch.dtype, enum.Enum)


def is_constant(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (
        isinstance(value, tuple) and all(map(is_constant, value))
    )


@dataclass(frozen=True)
class Code:
    """The text of one function, and the objects that it names."""

    text: str
    objects: tuple[Any, ...] = field(compare=False)
    identities: tuple[Any, ...]

    def function(self) -> Any:
        file = f"<fusezoo swap {hash(self):x}>"
        linecache.cache[file] = (len(self.text), None, self.text.splitlines(True), file)
        names = {f"_c{index}": value for index, value in enumerate(self.objects)}
        defined: dict[str, Any] = {}
        exec(compile(self.text, file, "exec"), names, defined)
        return defined.popitem()[1]


class Source:
    """Names objects for generated code, and gathers what that code assumes about its module."""

    def __init__(self, root: str) -> None:
        self.root = root  # the module's name in the code
        self._objects: dict[Any, Any] = {}
        self._assumptions: dict[str, None] = {}

    def name(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return repr(value)
        identity = (type(value), repr(value)) if is_constant(value) else id(value)
        self._objects.setdefault(identity, value)
        return f"_c{list(self._objects).index(identity)}"

    def global_of(self, function: Any, name: str) -> str:
        """An expression for the current value of a function's global."""
        module = sys.modules.get(function.__globals__.get("__name__"))
        if getattr(module, "__dict__", None) is function.__globals__:
            return f"{self.name(module)}.{name}"
        return f"{self.name(function.__globals__)}[{name!r}]"

    def assume(self, condition: str) -> None:
        self._assumptions[condition] = None

    def assume_same(self, expression: str, value: Any) -> None:
        name = self.name(value)
        if is_constant(value) and not isinstance(value, bool | None):
            self.assume(f"type(_v := {expression}) is {self.name(type(value))} and _v == {name}")
        else:
            self.assume(f"{expression} is {name}")

    def assume_function(self, expression: str, function: Any) -> None:
        self.assume_same(expression, function)
        # A notebook's autoreload keeps the function and replaces its code.
        if code := getattr(function, "__code__", None):
            self.assume_same(f"{self.name(function)}.__code__", code)

    def code(self, text: str) -> Code:
        return Code(text, tuple(self._objects.values()), tuple(self._objects))

    def assumptions(self) -> Code:
        """A function of the module that tells whether all the assumptions hold."""
        return self.code(
            f"def assumptions_hold({self.root}):\n"
            "    try:\n"
            f"        return {' and '.join(self._assumptions)}\n"
            "    except Exception:\n"
            "        return False\n"
        )
