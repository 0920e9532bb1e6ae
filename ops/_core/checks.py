"""Argument checks that name the op, the argument, what came and what was expected."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_float_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, got {type(value).__name__}")
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be float16, bfloat16, float32 or float64, got {value.dtype}"
        )
    if value.layout is not torch.strided and not value.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor, got layout {value.layout}")


def check_companion(
    op: str, name: str, value: Tensor | None, shape: tuple[int, ...], input: Tensor
) -> None:
    """Checks a tensor that goes with `input`, if it is there."""
    if value is None:
        return
    check_float_tensor(op, name, value)
    if value.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    if not (value.is_cpu and input.is_cpu) and value.device != input.device:
        raise ValueError(
            f"{op}: {name} must be on the input's device {input.device}, got {value.device}"
        )


def check_column_parameter(op: str, name: str, value: Tensor | None, input: Tensor) -> None:
    """Checks a tensor that has one element for each column of `input`, if it is there."""
    if value is not None:
        if input.dim() == 0:
            raise ValueError(f"{op}: with a {name}, input must have a dimension, got shape ()")
        check_companion(op, name, value, (input.shape[-1],), input)


def check_choice(op: str, name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def check_size(op: str, name: str, value: object) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    if int(value) < 1:
        raise ValueError(f"{op}: {name} must be at least 1, got {value}")


def check_number(
    op: str, name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> float:
    """Returns `value` as a float, if it is finite and within the bounds."""
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not (low <= number <= high and -math.inf < number < math.inf):
        bounds = f" between {low:g} and {high:g}" if high < math.inf else f" of at least {low:g}"
        raise ValueError(
            f"{op}: {name} must be a finite number{bounds if low > -math.inf else ''}, got {value}"
        )
    return number
