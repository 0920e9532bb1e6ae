"""Reads which child modules a block's forward calls, on what, by running it on symbols."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.retype import class_of


class Symbol:
    """Stands for a tensor, and allows only what the fused blocks reproduce: sums and `[0]`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: "Symbol") -> "Symbol":
        return Symbol("({} + {})".format(*sorted([self.text, other.text])))

    def __iadd__(self, other: "Symbol") -> "Symbol":
        raise TypeError("an in-place sum")

    def __getitem__(self, index: int) -> "Symbol":
        if index > 1:  # attention modules return pairs
            raise IndexError(index)
        return Symbol(f"{self.text}[{index}]")

    def __bool__(self) -> bool:
        raise TypeError("a branch on an argument")


class _StandIn:
    """Plays `self`: it has the block's methods, symbolic children, and the given attributes."""

    def __init__(self, block: nn.Module, attributes: dict[str, Any], calls: list[str]) -> None:
        def child(name: str) -> Callable[..., Symbol]:
            def call(*args: Any, **kwargs: Any) -> Symbol:
                named = (f"{key}={value!r}" for key, value in sorted(kwargs.items()))
                calls.append(f"{name}({', '.join([*map(repr, args), *named])})")
                return Symbol(calls[-1])

            return call

        members = {name: child(name) for name, m in block._modules.items() if m is not None}
        members |= {name: child(name) if value is child_marker else value
                    for name, value in attributes.items()}  # fmt: skip
        vars(self).update(members, _class=class_of(block))

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._class, name, None)
        if inspect.isfunction(method):
            return MethodType(method, self)
        # Not an AttributeError, which `hasattr` would swallow.
        raise LookupError(f"it reads self.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise LookupError(f"it sets self.{name}")


# As the value of an attribute, makes it a symbolic function like the children.
child_marker = object()


def trace(
    block: nn.Module, forward: Callable[..., Any], *args: Any, **attributes: Any
) -> list[str]:
    """Every child call that `forward(block, *args)` makes, in order, and then its result."""
    calls: list[str] = []
    try:
        result = forward(_StandIn(block, attributes, calls), *args)
    except Exception as error:
        raise unknown_version(str(error)) from error
    return [*calls, repr(result)]


def unknown_version(detail: str) -> UnsuitableError:
    return UnsuitableError(f"unrecognised version or kind of block: {detail}")


def require_only_child_calls(block: nn.Module) -> None:
    """Refuses a forward that names anything but children: a flag, a global, a decorator's state."""
    code = getattr(class_of(block).forward, "__code__", None)
    if code is None or code.co_freevars:
        raise unknown_version("its forward is decorated or calls super()")
    if others := sorted(set(code.co_names) - set(block._modules)):
        raise unknown_version(f"its forward also uses {', '.join(others)}")
