"""Replaces torch functions for the length of one call, in this thread alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

from fusezoo.ops._core.private import checkpoint_frame, side_effects_allowed, wrap_recomputation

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
        self.had_grad = torch.is_grad_enabled()
        # The checkpoints whose recomputation will enter this scope again.
        self.frames = [] if torch.compiler.is_dynamo_compiling() else [checkpoint_frame()[0]]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        for original, replacement in self.replacements:
            # A reentrant checkpoint that began inside will run again outside, where torch's runs.
            if func is original and (torch.is_grad_enabled() or not self.had_grad):
                output = replacement(*args, **kwargs)
                if output is not NotImplemented:
                    if not torch.compiler.is_dynamo_compiling():
                        self._hold_in_recomputation()
                    return output
        if torch.compiler.is_dynamo_compiling() and func is torch.Tensor.unflatten:
            func = torch.unflatten  # under a mode Dynamo traces into the method, and fails there
        return func(*args, **kwargs)

    def _hold_in_recomputation(self) -> None:
        """A checkpoint that began inside, as of a method, has to save the same tensors again."""
        frame, is_recomputing = checkpoint_frame()
        if frame is not None and not is_recomputing and frame not in self.frames:
            self.frames.append(frame)
            wrap_recomputation(frame, partial(redirected, self.replacements))
