"""What a module's forward can reach without calling another module: its methods and helpers."""

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from fusezoo.layers._swap.retype import stock_of

_DEPTH = 4
_PRODUCTS = frozenset({"@", "matmul", "bmm", "baddbmm", "einsum", "mm"})
# Their functions are known by name, and are not looked into.
_LIBRARIES = ("torch", "fusezoo.ops", "fusezoo.layers", "numpy", "builtins")


@dataclass
class Reach:
    names: set[str] = field(default_factory=set)  # of attributes, globals and torch's functions
    products: int = 0  # how many matrix products it spells out


def reach_of(module: nn.Module) -> Reach:
    reach, seen = Reach(), set()
    classes = [cls for cls in stock_of(module).__mro__ if cls not in (nn.Module, object)]
    members = [vars(module), *map(vars, classes)]
    found: list[Any] = [stock_of(module).forward]
    for _ in range(_DEPTH):
        functions, found = [function for value in found for function in _functions(value)], []
        for function in functions:
            if _is_in_library(function.__module__):
                reach.names.add(function.__name__)
            elif isinstance(function, FunctionType) and function not in seen:
                seen.add(function)
                names, products = _read(function.__code__)
                reach.names |= names
                reach.products += products
                found += _named_values(function, names, members)
    return reach


def _is_in_library(name: str | None) -> bool:
    return any(f"{name}.".startswith(f"{library}.") for library in _LIBRARIES)


@functools.lru_cache(maxsize=1024)
def _read(code: CodeType) -> tuple[frozenset[str], int]:
    names = set(code.co_names)
    products = sum(
        step.opname == "BINARY_MATRIX_MULTIPLY"
        or (step.opname == "BINARY_OP" and step.argrepr in _PRODUCTS)
        or (step.opcode in dis.hasname and step.argval in _PRODUCTS)
        for step in dis.get_instructions(code)
    )
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_names, inner_products = _read(inner)
            names |= inner_names
            products += inner_products
    return frozenset(names), products


def _named_values(function: FunctionType, names: frozenset[str], members: list[Any]) -> list[Any]:
    """Whatever one of its names may mean. No property runs, and no lazy import."""
    outer = [function.__globals__[name] for name in names if name in function.__globals__]
    spaces = [vars(v) for v in outer if type(v) is ModuleType and not _is_in_library(v.__name__)]
    values = [space[name] for space in (*members, *spaces) for name in names if name in space]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # an empty cell
            continue
    return outer + values


def _functions(value: Any) -> Iterator[Any]:
    """What a call of `value` runs."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        yield from _functions(value.__func__)
    elif isinstance(value, functools.partial):
        yield from _functions(value.func)
    elif isinstance(value, FunctionType):
        yield from _functions(value.__wrapped__) if hasattr(value, "__wrapped__") else [value]
    elif inspect.isbuiltin(value):
        yield value
    elif callable(value) and not isinstance(value, type | nn.Module):
        # Such as an attention processor of diffusers.
        call = inspect.getattr_static(type(value), "__call__")
        yield from _functions(call) if isinstance(call, FunctionType) else ()
