"""What both cross-entropies do with their targets: check them, and take the mean over them."""

from numbers import Integral

import torch
from torch import Tensor

from fusezoo.ops._core.checks import check_choice, check_companion, check_number
from fusezoo.ops._core.paths import is_plain
from fusezoo.ops._core.private import is_intercepted
from fusezoo.ops.reference._precision import compute_dtype

# ignore_index, label smoothing, and the cap or 0
Options = tuple[int, float, float]

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_options(
    op: str, ignore_index: int, reduction: str, smoothing: float, softcap: float | None
) -> Options:
    if not isinstance(ignore_index, (int, Integral)):
        raise TypeError(f"{op}: ignore_index must be an int, got {type(ignore_index).__name__}")
    check_choice(op, "reduction", reduction, ("mean", "sum", "none"))
    cap = 0.0 if softcap is None else check_number(op, "softcap", softcap)
    if softcap is not None and cap <= 0:
        raise ValueError(f"{op}: softcap must be positive, or None for no cap, got {softcap}")
    return int(ignore_index), check_number(op, "label_smoothing", smoothing, 0, 1), cap


def class_weights(op: str, weight: Tensor | None, classes: int, input: Tensor) -> Tensor | None:
    check_companion(op, "weight", weight, (classes,), input.device)
    return None if weight is None else weight.to(compute_dtype(input.dtype))


def is_soft(op: str, target: Tensor, logits_shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether `target` holds probabilities, and not class indices."""
    if not isinstance(target, Tensor):
        raise TypeError(f"{op}: target must be a Tensor, got {type(target).__name__}")
    if target.device != device:
        raise ValueError(
            f"{op}: target must be on the input's device {device}, got {target.device}"
        )
    if target.dtype in _INTEGERS:
        return False
    if not target.is_floating_point() or target.shape != logits_shape:
        raise TypeError(
            f"{op}: target must hold integer class indices, or probabilities of shape "
            f"{tuple(logits_shape)}, got {target.dtype} of shape {tuple(target.shape)}"
        )
    return True


def class_indices(
    op: str, target: Tensor, shape: tuple[int, ...], classes: int, ignore_index: int
) -> Tensor:
    """One int64 for each row. On a GPU, to check their range would make the host wait."""
    if target.shape != shape and not (len(shape) == 0 and target.shape == (1,)):
        raise ValueError(f"{op}: target must have shape {tuple(shape)}, got {tuple(target.shape)}")
    target = target.reshape(-1).long()
    is_readable = not (torch.compiler.is_compiling() or is_intercepted()) and is_plain(target)
    if is_readable and target.is_cpu:
        is_stray = (target != target.clamp(0, classes - 1)) & (target != ignore_index)
        if is_stray.any():
            raise ValueError(
                f"{op}: target {int(target[is_stray][0])} is out of range for {classes} classes, "
                f"and is not ignore_index ({ignore_index})"
            )
    return target


def total_of(values: Tensor) -> Tensor:
    """On a CPU, a running sum in float64: `sum` cuts a long one by the number of threads."""
    if not values.is_cpu or len(values) == 0:
        return values.sum()
    return values.cumsum(0, dtype=torch.float64)[-1]


def divisor_of(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """That of a mean."""
    counts = target != ignore_index
    if weight is None or len(weight) == 0:
        return counts.sum()
    return total_of(torch.where(counts, weight[target.clamp(0, len(weight) - 1)], 0))


def reduced(
    losses: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str
) -> Tensor:
    if reduction == "none":
        return losses
    total = total_of(losses)
    if reduction == "mean":
        total = total / divisor_of(target, weight, ignore_index)
    return total.to(losses.dtype, copy=True)
