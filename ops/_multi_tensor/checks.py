"""Argument checks shared by the merged updates and their optimizers."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fusezoo.ops._core.checks import FLOAT_DTYPES, check_number
from fusezoo.ops._multi_tensor.batch import Slot

# A schedule that ends at zero can miss it by a rounding error.
_ALMOST_ZERO = -1e-15
_DTYPES = (*FLOAT_DTYPES, torch.complex64, torch.complex128)


def finite(name: str, value: object) -> float:
    """`value`, a number or a tensor or array of one element, as a finite float."""
    if type(value) is not float and isinstance(value, Tensor | np.ndarray):
        if math.prod(value.shape) != 1:
            raise ValueError(f"{name} must hold one value, got shape {tuple(value.shape)}")
        value = value.item()
    return check_number("update", name, value)


def non_negative(name: str, value: object) -> float:
    number = finite(name, value)
    if number < _ALMOST_ZERO:
        raise ValueError(f"{name} must not be negative, got {number}")
    return number


def check_writable(name: str, tensor: Tensor) -> None:
    _check_dtype(name, tensor)
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")
    strides = tensor.stride()
    repeats = 0 in strides and any(
        n > 1 for n, s in zip(tensor.shape, strides, strict=True) if not s
    )
    if repeats and tensor.numel():
        raise ValueError(f"{name} is expanded (strides {strides}), so it cannot be written")


def _check_dtype(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32, float64 or complex, got {tensor.dtype}"
        )


def _check_matches(name: str, tensor: Tensor, param: Tensor, may_offload: bool) -> None:
    if tensor.shape != param.shape:
        raise ValueError(
            f"{name} must have its parameter's shape {tuple(param.shape)}, "
            f"got {tuple(tensor.shape)}"
        )
    if tensor.is_complex() != param.is_complex():
        raise TypeError(f"{name} is {tensor.dtype}, but its parameter is {param.dtype}")
    if tensor.device != param.device and not (may_offload and tensor.is_cpu):
        raise ValueError(
            f"{name} must be on its parameter's device {param.device}"
            f"{' or on the CPU' if may_offload else ''}, got {tensor.device}"
        )


def check_slots(slots: Iterable[Slot], state_names: Sequence[str]) -> None:
    """Raise for the first tensor that does not fit its parameter or is listed twice."""
    seen: dict[int, str] = {}
    for index, (param, grad, states, master, *_) in enumerate(slots):
        written = {f"params[{index}]": param}
        written |= {f"{name}[{index}]": t for name, t in zip(state_names, states, strict=False)}
        if master is not None:
            written[f"master_params[{index}]"] = master
        for name, tensor in written.items():
            check_writable(name, tensor)
            if tensor is not param:
                _check_matches(name, tensor, param, may_offload=True)
            if seen.setdefault(id(tensor), name) != name:
                raise ValueError(f"{name} and {seen[id(tensor)]} are the same tensor")
        _check_dtype(f"grads[{index}]", grad)
        _check_matches(f"grads[{index}]", grad, param, may_offload=False)
