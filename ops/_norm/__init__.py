"""What layer_norm and rms_norm share: one pair of kernels, and the way to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_companion, check_float_tensor
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.paths import device_type, use_kernel
from fusezoo.ops._core.private import autocast_devices
from fusezoo.ops._norm.graph import graph_backward
from fusezoo.ops._norm.kernels import norm_backward, norm_forward
from fusezoo.ops.reference import norm as reference
from fusezoo.ops.reference._precision import widened

# Where autocast runs torch's own norm in float32. It differs by device and torch version.
_FLOAT32_UNDER_AUTOCAST = {op: autocast_devices(op) for op in ("layer_norm", "rms_norm")}
# Where the kernels then write float32 themselves, which saves a pass and halves what is saved.
_WIDENING_DEVICES = ("cuda",)


def _forward(input: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    output, statistics = norm_forward(input, weight, bias, *settings)
    return output, (input, statistics, weight, bias), settings[:4]


def _stand_in(
    input: Tensor, weight: Any, bias: Any, dims: int, offset: float, eps: float, rms: bool
) -> Tensor:
    x, shape = input, input.shape[-dims:]
    if offset or any(t is not None and t.dtype is not x.dtype for t in (weight, bias)):
        x = widened(x)  # torch's norms take one dtype, and 16 bits would round a small weight away
        weight = None if weight is None else weight.to(x.dtype) + offset
        bias = None if bias is None else bias.to(x.dtype)
    if not rms:
        return torch.layer_norm(x, shape, weight, bias, eps).to(input.dtype)
    output = torch.rms_norm(x, shape, weight, eps)
    return (output if bias is None else output + bias).to(input.dtype)


_NORM = Op(
    "Norm",
    reference.norm,
    kernel=lambda *arguments: norm_forward(*arguments)[0],
    forward=_forward,
    backward=norm_backward,
    graph_backward=graph_backward,
    stand_in=_stand_in,
    stand_in_differentiates_once=True,
)


def autocast_widens(op: str, tensor: Tensor) -> bool:
    """Whether torch's `op` would give float32 for this 16-bit tensor just now."""
    if tensor.element_size() != 2:
        return False
    device = device_type(tensor)
    widens = _FLOAT32_UNDER_AUTOCAST[op].get(device)
    if widens is None:
        return bool(getattr(torch, op)(tensor.new_ones(1, 1), (1,)).dtype is torch.float32)
    return widens and torch.is_autocast_enabled(device)


def kernel_widens(*tensors: Any) -> bool:
    """Whether these tensors go to a kernel, and it takes `widen` as a last setting."""
    return device_type(tensors[0]) in _WIDENING_DEVICES and use_kernel(*tensors)


def norm(
    op: str,
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    weight_offset: float,
    eps: float,
) -> Tensor:
    check_float_tensor(op, "input", input)
    given, sizes, device = normalized_shape, input.shape, input.device
    shape: Any = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if not shape or (*sizes,)[-len(shape) :] != shape:  # a tuple is quicker to slice than a Size
        if not all(isinstance(size, (int, torch.SymInt)) for size in shape):
            raise TypeError(f"{op}: normalized_shape must be one or more ints, got {given!r}")
        raise ValueError(
            f"{op}: normalized_shape must be the last one or more dimensions of the input's shape "
            f"{tuple(sizes)}, got {shape}"
        )
    check_companion(op, "weight", weight, shape, device)
    check_companion(op, "bias", bias, shape, device)
    settings = (len(shape), weight_offset, eps, op == "rms_norm")
    if autocast_widens(op, input):
        if kernel_widens(input, weight, bias):
            return _NORM.run((input, weight, bias), (*settings, True))
        input = input.float()
    return _NORM.run((input, weight, bias), settings)
