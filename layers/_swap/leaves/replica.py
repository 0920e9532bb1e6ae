"""Runs a module's own forward on probe tensors, on a copy, allowing only smooth arithmetic.

Two formulas built from such arithmetic that agree on random input agree everywhere. A clamp, a
comparison or a random draw could hide outside the probes, so any other call ends the probe before
it runs.
"""

import copy
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.retype import stock_of
from fusezoo.layers._swap.state import preserved
from fusezoo.ops._core.private import version

_REDUCTIONS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm"}
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "radd", "rsub", "rmul", "rdiv", "truediv", "rtruediv", "neg"),
    *("iadd", "isub", "imul", "idiv", "itruediv", "multiply", "divide", "subtract", "addcmul"),
    *("pow", "square", "sqrt", "rsqrt", "reciprocal", "erf", "tanh", "sigmoid"),
    *("layer_norm", "rms_norm", "gelu", "silu", "linalg_norm"),
}
_PLUMBING = {
    *("to", "type", "type_as", "float", "double", "contiguous", "clone", "unsqueeze", "flatten"),
    *("view", "view_as", "reshape", "reshape_as", "expand", "expand_as", "unflatten"),
    *("get", "size", "dim", "ndimension", "numel", "is_floating_point", "promote_types"),
    *("tensor", "scalar_tensor", "set_grad_enabled"),
}
_MOVES_DIMENSIONS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes"}
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "_compiled_call_impl", "_is_hf_initialized"}


class _OnlyArithmetic(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func.__name__.strip("_")
        if name in _MOVES_DIMENSIONS:
            raise UnsuitableError("it moves dimensions, as a channels-first norm does")
        if name in _REDUCTIONS:
            name += repr((args[1:], kwargs))
        elif name == "get":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        elif name not in _ARITHMETIC and name not in _PLUMBING:
            raise UnsuitableError(f"it also calls {name}")
        self.calls.append(name)
        return func(*args, **(kwargs or {}))


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """What the module's class put on it, apart from tensors and child modules."""
    members = {**module._parameters, **module._buffers, **vars(module)}
    return {
        name: value
        for name, value in members.items()
        if name not in _MODULE_ATTRIBUTES and not isinstance(value, Tensor)
    }


def tensor_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    members = {**module._parameters, **module._buffers, **vars(module)}
    if parametrize.is_parametrized(module):
        with preserved(module), torch.no_grad():
            members |= {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
    return {name: tuple(t.shape) for name, t in members.items() if isinstance(t, Tensor)}


class Replica:
    """A copy of a childless module that has no hooks and takes its tensors from the caller."""

    def __init__(self, module: nn.Module) -> None:
        self.module = object.__new__(stock_of(module))
        nn.Module.__init__(self.module)
        try:
            attributes = copy.deepcopy(attributes_of(module), {id(module): self.module})
        except Exception as error:
            raise UnsuitableError(f"it cannot be copied for probing: {error}") from error
        vars(self.module).update(attributes)
        # The torch calls of the latest run.
        self.calls: list[str] = []
        self.has_read_sizes = False

    def __call__(self, input: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        vars(self.module).update(tensors)
        before = self._state(input)
        try:
            with _OnlyArithmetic() as mode:
                output = self.module.forward(input)
        except UnsuitableError:
            raise
        except Exception as error:
            raise ProbeRejectedError(
                f"it rejects a probe of shape {tuple(input.shape)} ({type(error).__name__})"
            ) from error
        self.calls = mode.calls
        self.has_read_sizes |= not {"shape", "size", "numel"}.isdisjoint(mode.calls)
        if self._state(input) != before:
            raise UnsuitableError("its forward has side effects")
        if not isinstance(output, Tensor) or output.shape != input.shape:
            raise UnsuitableError("its output is not a tensor of its input's shape")
        return output

    def _state(self, input: Tensor) -> list[Any]:
        values = [input, *vars(self.module).values()]
        return [random.getstate(), *((id(value), _revision(value)) for value in values)]


class ProbeRejectedError(UnsuitableError):
    """The module's own forward raised."""


def _revision(value: Any) -> Any:
    """Something that moves when `value` is changed in place."""
    if isinstance(value, Tensor):
        return version(value)
    if isinstance(value, dict):
        return [id(item) for item in value.values()]
    if isinstance(value, list | set):
        return [id(item) for item in value]
    return None
