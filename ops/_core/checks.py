"""Argument checks that name the op, the argument, what came and what was expected."""

from math import inf
from numbers import Integral, Real

import torch
from torch import Tensor, strided

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_float_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, got {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        refuse_quantized(op, name, value)
        raise TypeError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, got {value.dtype}"
        )
    if value.layout is not strided and not value.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor, got layout {value.layout}")


def refuse_quantized(op: str, name: str, value: Tensor) -> None:
    if value.is_quantized:
        raise TypeError(
            f"{op}: {name} is quantized ({value.dtype}), and fused ops take floats. Call undo() "
            "on swap's report before you quantize the model"
        )


def check_companion(
    op: str, name: str, value: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> None:
    """Checks a tensor that goes with the input, if it is there."""
    if value is None:
        return
    if not (isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES and value.layout is strided):
        check_float_tensor(op, name, value)
    if value.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    if value.device != device:
        raise ValueError(f"{op}: {name} must be on the input's device {device}, got {value.device}")


def row_shape(op: str, shape: tuple[int, ...]) -> tuple[int]:
    """The shape of a parameter that has one element for each column of the input."""
    if not shape:
        raise ValueError(f"{op}: input must have a dimension, got shape ()")
    return (shape[-1],)


def check_choice(op: str, name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def check_size(op: str, name: str, value: object) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    if int(value) < 1:
        raise ValueError(f"{op}: {name} must be at least 1, got {value}")


def check_number(op: str, name: str, value: object, low: float = -inf, high: float = inf) -> float:
    """Returns `value` as a float, if it is finite and within the bounds."""
    if not isinstance(value, (float, int, Real)):
        # torch's functions take a constant 0-d tensor for a number.
        if not isinstance(value, Tensor) or value.dim() or value.requires_grad:
            raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
        return check_number(op, name, value.item(), low, high)
    number = float(value)
    if not (low <= number <= high and -inf < number < inf):
        bounds = f" between {low:g} and {high:g}" if high < inf else f" of at least {low:g}"
        raise ValueError(
            f"{op}: {name} must be a finite number{bounds if low > -inf else ''}, got {value}"
        )
    return number
