"""The derivatives of a linear layer's cross-entropy.

The forward pass of a mean or a sum finds the gradients while it has the logits, which saves one
product in four. They stay unscaled and in float32 until the loss's own gradient is known.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusezoo.ops._core.op import Op, reference_gradients
from fusezoo.ops._core.paths import device_type, needs_grad
from fusezoo.ops._core.private import is_batched
from fusezoo.ops._matmul import operand_dtype
from fusezoo.ops.cross_entropy import rows
from fusezoo.ops.cross_entropy.sweep import sweep
from fusezoo.ops.cross_entropy.targets import Options, divisor_of, reduced
from fusezoo.ops.reference import cross_entropy as reference
from fusezoo.ops.reference._precision import compute_dtype, under_autocast

_NO_GRADIENTS = (False, False, False)
# A CPU rounds 16-bit products, which is not worth it for a smaller layer.
_FEWEST_NARROW_WEIGHTS = 2**18


class _Settings(NamedTuple):
    options: Options
    reduction: str
    operand: torch.dtype  # of the products
    wanted: tuple[bool, bool, bool]  # the gradients of input, weight and bias


def _reference(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    settings: _Settings,
) -> Tensor:
    ignore_index = settings.options[0]
    input = input.masked_fill((target == ignore_index)[:, None], 0)
    logits = reference.logits_of(input, linear_weight, bias)
    losses = reference.row_losses(logits, target, weight, *settings.options)
    return reduced(losses, target, weight, ignore_index, settings.reduction)


def _stand_in(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    settings: _Settings,
) -> Tensor:
    bias = None if bias is None else bias.to(input.dtype)
    logits = functional.linear(input, linear_weight.to(input.dtype), bias)
    losses = rows.stand_in(logits, target, weight, *settings.options)
    return reduced(losses, target, weight, settings.options[0], settings.reduction)


def _swept(tensors: Any, settings: _Settings, wanted: tuple[bool, ...]) -> Any:
    """The loss, and what is left of `Swept`."""
    losses, *grads = sweep(None, *tensors, *settings.options, settings.operand, wanted)
    return reduced(losses, tensors[3], tensors[4], settings.options[0], settings.reduction), grads


def _forward(*arguments: Any) -> Any:
    tensors, settings = arguments[:5], arguments[5]
    if settings.reduction == "none":
        return _swept(tensors, settings, _NO_GRADIENTS)[0], tensors, (settings, [])
    loss, grads = _swept(tensors, settings, settings.wanted)
    # They are not saved tensors, so that backward can scale them in place and hand them over.
    return loss, tensors, (settings, grads)


def _backward(grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    tensors, settings, held = saved[:5], saved[5], saved[6]
    is_per_row = settings.reduction == "none"
    in_place = not torch.compiler.is_compiling()
    if in_place and is_batched(grad):
        return tuple(_graph_backward(grad, *saved))
    grads = list(held)
    if in_place:
        held.clear()  # a second backward pass computes them again
    if not grads:
        problem = (*tensors, *settings.options, settings.operand, settings.wanted)
        grads = list(sweep(grad if is_per_row else None, *problem)[1:])
    scale = grads.pop() * (1 if is_per_row else grad)
    if settings.reduction == "mean":
        # With every row ignored, the loss is NaN and the gradients are 0.
        (target, weight), ignore_index = tensors[3:], settings.options[0]
        counts_any = (target != ignore_index).any()
        scale = scale / torch.where(counts_any, divisor_of(target, weight, ignore_index), 1)
    found = [
        (each.mul_(scale) if in_place else each * scale).to(tensor.dtype) if wants else None
        for each, tensor, wants in zip(grads, tensors[:3], settings.wanted, strict=True)
    ]
    return *found, None, None


def _graph_backward(grad: Tensor, *saved: Any) -> list[Any]:
    return reference_gradients(_reference, saved[:5], saved[5:6], grad)


_LINEAR_CROSS_ENTROPY: Op[Tensor] = Op(
    "LinearCrossEntropy",
    _reference,
    kernel=lambda *arguments: _swept(arguments[:5], arguments[5], _NO_GRADIENTS)[0],
    forward=_forward,
    backward=_backward,
    graph_backward=_graph_backward,
    stand_in=_stand_in,
)


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would now cast the operands of `input`'s product."""
    is_cast = under_autocast(input) and input.dtype != torch.float64
    return torch.get_autocast_dtype(device_type(input)) if is_cast else None


def _operand(input: Tensor, linear_weight: Tensor) -> torch.dtype:
    wide = compute_dtype(input.dtype)
    if input.is_cpu and linear_weight.numel() < _FEWEST_NARROW_WEIGHTS:
        return wide
    shared = input.dtype if input.dtype == linear_weight.dtype else wide
    return operand_dtype(autocast_dtype(input) or shared, input.device)


def loss(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    options: Options,
    reduction: str,
) -> Tensor:
    """`input` is a matrix."""
    wanted = needs_grad(input), needs_grad(linear_weight), needs_grad(bias)
    settings = _Settings(options, reduction, _operand(input, linear_weight), wanted)
    tensors = input, linear_weight, bias, target, weight
    if needs_grad(weight):
        return _reference(*tensors, settings)
    return _LINEAR_CROSS_ENTROPY.run(tensors, (settings,))
