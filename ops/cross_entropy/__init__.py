"""Cross-entropy, of logits or of the linear layer that would give them."""

from torch import Tensor

from fusezoo.ops._core.checks import check_companion, check_float_tensor
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops.cross_entropy import linear, rows
from fusezoo.ops.cross_entropy.targets import (
    check_options,
    class_indices,
    class_weights,
    is_soft,
    reduced,
    total_of,
)
from fusezoo.ops.reference import cross_entropy as reference

__all__ = ["cross_entropy", "linear_cross_entropy"]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """As `F.cross_entropy`. The loss of 16-bit logits is float32.

    Args:
        input: Logits, `(classes,)`, `(rows, classes)` or `(batch, classes, ...)`.
        target: Class indices, shaped as `input` without its classes. Or probabilities, shaped as
            `input`, which take plain torch ops.
        weight: `(classes,)`. A mean is divided by the weights of its targets.
        ignore_index: A target whose row counts for nothing, whatever it holds.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each target that is spread over all classes.
        softcap: If given, the logits become `softcap * tanh(input / softcap)`.
    """
    op = "cross_entropy"
    if needs_detour(input, target, weight):
        _refuse_nested(op, input)
        return detour(
            cross_entropy,
            input,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
        )
    if hasattr(input, "_fusezoo_cross_entropy"):  # the logits of swap(loss=True)
        return input._fusezoo_cross_entropy(  # type: ignore[no-any-return]
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
        )
    check_float_tensor(op, "input", input)
    options = check_options(op, ignore_index, reduction, label_smoothing, softcap)
    if input.dim() == 0:
        raise ValueError(f"{op}: input must have a dimension of classes, got shape ()")
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    shape, classes = logits.shape[:-1], logits.shape[-1]
    weight = class_weights(op, weight, classes, input)
    if logits.dim() != 2:
        logits = _as_rows(logits)
    if is_soft(op, target, input.shape, input.device):
        target = _as_rows(target.movedim(1, -1) if input.dim() > 2 else target)
        return _soft(logits, target, weight, options, reduction, shape)
    target = class_indices(op, target, shape, classes, ignore_index)
    losses = rows.losses(logits, target, weight, options)
    if reduction == "none":
        return losses.reshape(shape)
    return reduced(losses, target, weight, ignore_index, reduction)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The cross-entropy of `F.linear(input, linear_weight, linear_bias)`, a few rows at a time.

    Args:
        input: `(..., features)`.
        linear_weight: `(classes, features)`, of any float dtype.
        target: Class indices, `(...)`. Or probabilities, `(..., classes)`, which take plain torch
            ops and hold all the logits.
        linear_bias: `(classes,)`, of any float dtype.

    The other arguments are those of `cross_entropy`.
    """
    op = "linear_cross_entropy"
    if needs_detour(input, linear_weight, target, linear_bias, weight):
        _refuse_nested(op, input)
        return detour(
            linear_cross_entropy,
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            softcap=softcap,
        )
    check_float_tensor(op, "input", input)
    check_float_tensor(op, "linear_weight", linear_weight)
    options = check_options(op, ignore_index, reduction, label_smoothing, softcap)
    if input.dim() == 0 or linear_weight.dim() != 2:
        raise ValueError(
            f"{op}: input must have shape (..., features) and linear_weight (classes, features), "
            f"got {tuple(input.shape)} and {tuple(linear_weight.shape)}"
        )
    shape, classes = input.shape[:-1], linear_weight.shape[0]
    check_companion(op, "linear_weight", linear_weight, (classes, input.shape[-1]), input.device)
    check_companion(op, "linear_bias", linear_bias, (classes,), input.device)
    weight = class_weights(op, weight, classes, input)
    layer = _as_rows(input), linear_weight, linear_bias
    if is_soft(op, target, (*shape, classes), input.device):
        logits = reference.logits_of(*layer)
        return _soft(logits, _as_rows(target), weight, options, reduction, shape)
    target = class_indices(op, target, shape, classes, ignore_index)
    loss = linear.loss(*layer, target, weight, options, reduction)
    return loss.reshape(shape) if reduction == "none" else loss


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor.flatten(0, -2)


def _soft(
    logits: Tensor,
    probabilities: Tensor,
    weight: Tensor | None,
    options: tuple[int, float, float],
    reduction: str,
    shape: tuple[int, ...],
) -> Tensor:
    losses = reference.soft_row_losses(logits, probabilities, weight, *options[1:])
    if reduction == "none":
        return losses.reshape(shape)
    return (total_of(losses) / (len(losses) if reduction == "mean" else 1)).to(losses.dtype)


def _refuse_nested(op: str, input: object) -> None:
    if isinstance(input, Tensor) and input.is_nested:
        raise TypeError(f"{op}: input must not be nested; pass its values() and the target's")
