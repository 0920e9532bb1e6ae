"""Replaces torch functions for the length of one call, in this thread alone."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

from fusezoo.ops._core.private import side_effects_allowed

Result = TypeVar("Result")
# A torch function, and what is called in its place. NotImplemented leaves a call to torch.
Replacement = tuple[Callable[..., Any], Callable[..., Any]]


def redirected(
    replacements: tuple[Replacement, ...],
    function: Callable[..., Result],
    /,
    *args: Any,
    **kwargs: Any,
) -> Result:
    """Inside, every torch call costs a few microseconds more: use it only where it pays."""

    def run() -> Result:
        with _Redirect(replacements):
            return function(*args, **kwargs)

    if not torch.compiler.is_dynamo_compiling():
        return run()
    # Inside a checkpoint, Dynamo takes a mode for a side effect, although it is left again.
    allow = side_effects_allowed()
    return function(*args, **kwargs) if allow is None else cast(Result, allow(run))


class _Redirect(TorchFunctionMode):
    def __init__(self, replacements: tuple[Replacement, ...]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        for original, replacement in self.replacements:
            if func is original:
                output = replacement(*args, **kwargs)
                if output is not NotImplemented:
                    return output
        return func(*args, **kwargs)
