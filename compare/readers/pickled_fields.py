"""Reads the plain fields of an object that `torch.save` wrote, such as `training_args.bin`.

Nothing is unpickled: `pickletools` lists the file's instructions, and none is carried out.
"""

import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Any

_LARGEST_PICKLE = 2**20
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_OTHER = object()


def read_pickled_fields(path: Path) -> dict[str, Any]:
    """The fields that hold a number, text, a flag or an enum. Raises ValueError if damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(name) as file:
                return _last_dict(file.read(_LARGEST_PICKLE))
    except (zipfile.BadZipFile, zlib.error, StopIteration, LookupError) as error:
        raise ValueError(repr(error)) from None


def _last_dict(data: bytes) -> dict[str, Any]:
    """An object's own fields are the last dict to be filled."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    items: list[Any] = []
    for op, argument, _ in pickletools.genops(data):
        if op.name == "MARK":
            marks.append(len(stack))
        elif op.name.endswith("PUT") or op.name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif op.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            start = len(stack) - len(op.stack_before)
            if pickletools.markobject in op.stack_before:
                start = marks.pop() - op.stack_before.index(pickletools.markobject)
            if op.name == "SETITEMS":
                items = stack[start + 1 :]
            if op.name in ("TUPLE1", "REDUCE"):  # An enum is its class, called with its value.
                value = stack[-1]
            elif op.stack_before or argument is None or op.name == "GLOBAL":
                value = _CONSTANTS.get(op.name, _OTHER)
            else:
                value = argument
            stack[start:] = [value] * len(op.stack_after)
    return {
        key: value
        for key, value in zip(items[::2], items[1::2], strict=True)
        if isinstance(key, str) and isinstance(value, str | int | float | None)
    }
