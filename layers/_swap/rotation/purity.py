"""Whether a function only rearranges, adds and multiplies tensors, whatever their sizes.

Such a function has no side effects, so a probe may run it. And it has no large number to compare a
size with, so what holds for a probe's small sizes holds for all.
"""

import dis
import inspect
import re
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.source import Source, is_constant

LARGEST_NUMBER = 4

_ATTRIBUTES = {
    *("shape", "size", "dim", "ndim", "dtype", "device", "real", "imag"),
    *("add", "sub", "mul", "neg", "addcmul", "clone", "contiguous", "empty_like", "zeros_like"),
    *("cat", "concat", "concatenate", "stack", "chunk", "split", "unbind", "narrow", "select"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "tile", "flip", "roll", "transpose"),
    *("permute", "to", "type", "type_as", "float", "double", "float32", "float64"),
    *("view_as_complex", "view_as_real", "complex"),
}
_BUILTINS = {"len", "int", "tuple", "list", "range", "enumerate", "zip", "slice", "isinstance"}
_BUILTINS |= {"AssertionError", "RuntimeError", "TypeError", "ValueError"}
_EFFECTS = re.compile("(STORE|DELETE)_(GLOBAL|ATTR)|IMPORT_|SETUP_|PUSH_EXC_INFO|BEFORE_WITH|YIELD")


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its comprehensions and inner functions."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions_of(inner)


def is_method(owner: type, name: str) -> bool:
    """A plain or a static one, whose name cannot also mean something of torch's."""
    if name.startswith("__") or name in vars(torch) or hasattr(torch.Tensor, name):
        return False
    member = inspect.getattr_static(owner, name, None)
    return inspect.isfunction(member.__func__ if isinstance(member, staticmethod) else member)


def require_pure_method(
    owner: type, name: str, source: Source, callers: tuple[Any, ...] = ()
) -> Hashable:
    """The same for a method, which may use its object only to call others of its kind."""
    function = getattr(owner, name)
    source.assume_same(f"{source.name(owner)}.{name}", function)
    if callers:
        source.assume(f"({source.root} is None or {name!r} not in {source.root}.__dict__)")
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    return is_static, require_pure(function, source, callers, owner)


def require_pure(
    function: FunctionType,
    source: Source,
    callers: tuple[Any, ...] = (),
    owner: type | None = None,
) -> Hashable:
    """Makes `source` assume that the function, and all that it names, stay as they are.

    Returns what it is made of, which copies of it in other modules share.
    """
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if function.__closure__ or function in callers or not is_constant(defaults):
        raise UnsuitableError("is decorated, recursive or a closure")
    _require_small(defaults)
    source.assume_same(f"{source.name(function)}.__code__", function.__code__)
    parts: list[Any] = [str(inspect.signature(function, follow_wrapped=False))]
    for instruction in instructions_of(function.__code__):
        operation, name = instruction.opname, instruction.argval
        parts.append((operation, instruction.argrepr or instruction.arg))
        if _EFFECTS.match(operation):
            raise UnsuitableError("may have side effects")
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and name not in _ATTRIBUTES:
            if owner is None or not is_method(owner, name):
                raise UnsuitableError(f"also uses {name}")
            parts.append(require_pure_method(owner, name, source, (*callers, function)))
        if operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            _require_small(name)
        elif operation == "LOAD_GLOBAL" and (name in function.__globals__ or name not in _BUILTINS):
            value = function.__globals__.get(name)
            if inspect.isfunction(value) and not _is_torchs(value):
                parts.append(require_pure(value, source, (*callers, function)))
            elif _is_torchs(value) or (owner and value is owner):
                parts.append(value)
            else:
                raise UnsuitableError(f"also uses {name}")
            source.assume_same(source.global_of(function, name), value)
    return tuple(parts)


def _require_small(value: Any) -> None:
    if isinstance(value, tuple | frozenset):
        for item in value:
            _require_small(item)
    elif isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
        raise UnsuitableError(f"also uses the number {value}")


def _is_torchs(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ == "torch"
    is_from_torch = str(getattr(value, "__module__", "")).partition(".")[0] == "torch"
    return is_from_torch and inspect.isroutine(value) and value.__name__ in _ATTRIBUTES
