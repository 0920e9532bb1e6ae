"""What running a function on symbols cannot show, read from its instructions.

Whatever is not known here is refused, so a new Python costs a fusion and never a wrong answer.
"""

import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType
from typing import Any

from fusezoo.layers._swap.errors import unknown_block

_INERT = {"NOP", "RESUME", "CACHE", "EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOT_TAKEN"}
_HANDLERS = re.compile("SETUP_|PUSH_EXC_INFO|BEFORE_WITH")
_UNTRACEABLE = {
    _HANDLERS: "has a try or a with",
    re.compile("(STORE|DELETE)_GLOBAL"): "sets a global",
    re.compile("IMPORT_"): "imports",
    re.compile("MATCH_|DICT_UPDATE"): "looks into its arguments",
    re.compile("MAKE_FUNCTION|YIELD"): "defines a function or a generator",
}
_LOCAL_ACCESS = re.compile("(LOAD|STORE)_FAST(?!_AND_CLEAR|_MAYBE)")


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """(operation, argument), alike for every Python. "TARGET" marks where a jump lands."""
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            yield "TARGET", None
        if accesses := _LOCAL_ACCESS.findall(name):
            yield from zip(accesses, [argument] if len(accesses) == 1 else argument, strict=True)
        elif name.startswith("POP_JUMP") and name.endswith("_NONE"):
            yield from [("LOAD_CONST", None), ("IS_OP", None), ("POP_JUMP", None)]
        elif name in ("CALL", "CALL_METHOD", "CALL_FUNCTION"):
            yield "CALL", argument
        elif name == "LOAD_SMALL_INT":
            yield "LOAD_CONST", argument
        elif name not in _INERT:
            yield "LOAD_ATTR" if name == "LOAD_METHOD" else name, argument


def require_traceable(code: CodeType) -> None:
    if code.co_freevars:
        raise unknown_block("its forward is a closure or calls super()")
    for operation, _ in _steps(code):
        for pattern, reason in _UNTRACEABLE.items():
            if pattern.match(operation):
                raise unknown_block(f"its forward {reason}")


@functools.cache
def multiplies(code: CodeType) -> bool:
    return "mul" in code.co_names or any(
        instruction.argrepr in ("*", "*=") or instruction.opname.endswith("_MULTIPLY")
        for instruction in dis.get_instructions(code)
    )


def compared_with_none(code: CodeType) -> tuple[set[str], set[str]]:
    """The arguments and the attribute names that meet `is None`, which no symbol can notice."""
    steps = list(_steps(code))
    arguments, attributes = set(), set()
    unassigned = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for index, (operation, argument) in enumerate(steps):
        if operation == "STORE":
            unassigned.discard(argument)
        elif operation == "IS_OP":
            (access, name), other = steps[index - 2 : index]
            if other == ("LOAD_CONST", None) and access == "LOAD_ATTR":
                attributes.add(name)
            elif other == ("LOAD_CONST", None) and access == "LOAD" and name in unassigned:
                arguments.add(name)
            else:
                raise unknown_block("its forward uses `is` on a value that it computes")
    return arguments, attributes


def is_tail_call(code: CodeType) -> bool:
    """Whether a decorator's wrapper ends in `return function(*args, **kwargs)`, and only so."""
    operations = [operation for operation, _ in _steps(code)]
    returns = [before for before, name in pairwise(operations) if name.startswith("RETURN")]
    calls = operations.count("CALL_FUNCTION_EX")
    return (
        returns == ["CALL_FUNCTION_EX"] and calls == 1 and not any(map(_HANDLERS.match, operations))
    )


@dataclass(frozen=True)
class Ending:
    """A forward's last act is `self.second(self.first(...))`, whose result it returns."""

    first: str
    second: str
    position: int | None  # in the returned tuple, if there is one


def ending_of(code: CodeType) -> Ending | None:
    """How the function ends on every path, if it uses those two children nowhere else."""
    steps = list(_steps(code))
    returns = [index for index, (name, _) in enumerate(steps) if name.startswith("RETURN")]
    if len(returns) != 1 or any(_HANDLERS.match(name) for name, _ in steps):
        return None
    self = ("LOAD", code.co_varnames[0])
    for start in range(returns[0] - 1, -1, -1):
        result, calls = _evaluate(steps[start : returns[0]])
        if len(calls) < 2:
            continue
        first, second = calls[-2:]
        items = list(result[1:]) if result[0] == "BUILD_TUPLE" else [result]
        computed = [item for item in items if item[0] not in ("LOAD", "LOAD_CONST")]
        names = [call[1][2] for call in (first, second) if call[1][:2] == ("LOAD_ATTR", self)]
        is_chain = len(first) == 3 and second[2:] == (first,) and computed == [second]
        uses = [argument for _, argument in steps if isinstance(argument, str)]
        if is_chain and [uses.count(name) for name in names] == [1, 1]:
            position = items.index(second) if result[0] == "BUILD_TUPLE" else None
            return Ending(names[0], names[1], position)
        break
    return None


def _evaluate(steps: list[tuple[str, Any]]) -> tuple[Any, list[Any]]:
    """The value that whole, unbranching statements leave, and their calls, as nested tuples."""
    stack: list[Any] = []
    variables: dict[str, Any] = {}
    calls = []
    for step in steps:
        operation, argument = step
        taken = {"STORE": 1, "LOAD_ATTR": 1, "LOAD": 0, "LOAD_CONST": 0}.get(operation)
        if operation in ("CALL", "BUILD_TUPLE"):
            taken = argument + (operation == "CALL")
        if taken is None or taken > len(stack):
            return None, []
        stack, operands = stack[: len(stack) - taken], stack[len(stack) - taken :]
        if operation == "STORE":
            variables[argument] = operands[0]
        elif operation == "LOAD_ATTR":
            stack.append((operation, *operands, argument))
        elif operation in ("LOAD", "LOAD_CONST"):
            stack.append(variables.get(argument, step) if operation == "LOAD" else step)
        else:
            stack.append((operation, *operands))
            calls += stack[-1:] if operation == "CALL" else []
    return (stack[0], calls) if len(stack) == 1 else (None, [])
