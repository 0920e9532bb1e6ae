"""The momentum update and the gradient norm in plain torch, one tensor at a time."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

# What torch.nn.utils.clip_grad_norm_ adds to the norm.
_CLIP_EPS = 1e-6


class Rule(NamedTuple):
    """The settings that all tensors of one update share. Its tensors hold one value each."""

    momentum: float
    nesterov: bool
    rescale_grad: float
    dampening: float = 0.0
    # Every 16-bit parameter has a master, and overrules it wherever the two disagree.
    follow_params: bool = False
    max_grad_norm: float = float("inf")
    grad_norm: Tensor | None = None
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def to(self, device: torch.device) -> "Rule":
        return Rule._make(item.to(device) if isinstance(item, Tensor) else item for item in self)


class Slot(NamedTuple):
    """One parameter with all that is its own."""

    param: Tensor
    grad: Tensor
    velocity: Tensor | None
    master: Tensor | None
    lr: float | Tensor
    weight_decay: float

    def written(self) -> list[Tensor]:
        return [tensor for tensor in (self.param, self.velocity, self.master) if tensor is not None]


def _widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _grad_factor(rule: Rule) -> float | Tensor:
    factor: float | Tensor = rule.rescale_grad
    if rule.grad_scale is not None:
        factor = factor / rule.grad_scale.to(_widest_float(rule.grad_scale.device)).reshape(())
    if rule.grad_norm is not None:
        norm = rule.grad_norm + _CLIP_EPS
        factor = factor * torch.where(norm <= rule.max_grad_norm, 1.0, rule.max_grad_norm / norm)
    return factor


def _unless_skipped(new: Tensor, old: Tensor | float, rule: Rule) -> Tensor:
    return new if rule.found_inf is None else new.where(rule.found_inf.reshape(()) == 0, old)


def update_(slot: Slot, rule: Rule) -> None:
    """Take one step, in float32 or wider, and copy each result into the tensor it belongs to."""
    param, grad, velocity, master, lr, weight_decay = slot
    dtypes = (tensor.dtype for tensor in (grad, *slot.written()))
    dtype = reduce(torch.promote_types, dtypes, torch.float32)

    weight = param.to(dtype)
    if master is not None and rule.follow_params:
        weight = master.to(dtype).where(master.to(param.dtype) == param, weight)
    elif master is not None:
        weight = master.to(dtype)

    step = grad.to(dtype) * _grad_factor(rule)
    if weight_decay != 0:
        step = step + weight_decay * weight
    if velocity is not None:
        new_velocity = rule.momentum * velocity.to(dtype) + (1 - rule.dampening) * step
        step = step + rule.momentum * new_velocity if rule.nesterov else new_velocity
        velocity.copy_(_unless_skipped(new_velocity, velocity, rule))

    weight = weight - lr * step
    if master is not None:
        weight = weight.to(master.dtype)  # so that the parameter is its master, rounded
        master.copy_(_unless_skipped(weight, master, rule))
    param.copy_(_unless_skipped(weight, param, rule))


def sparse_update_(slot: Slot, rule: Rule) -> None:
    """`update_` for a sparse COO gradient and no velocity, master or decay: only its rows move."""
    grad = slot.grad.coalesce()
    change = _unless_skipped(-slot.lr * (grad.values() * _grad_factor(rule)), 0.0, rule)
    slot.param.index_put_(tuple(grad.indices()), change.to(slot.param.dtype), accumulate=True)


def _norm(tensor: Tensor) -> Tensor:
    wide = _widest_float(tensor.device)
    if tensor.numel() == 0:
        return torch.zeros((), dtype=wide, device=tensor.device)
    values = tensor.abs().to(wide)
    largest = values.amax()
    unit = largest.where((largest > 0) & (largest < torch.inf), 1.0)  # keeps the squares in range
    return (values / unit).square().sum().sqrt() * unit


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of all elements of all tensors, on the first one's device."""
    return _norm(torch.stack([_norm(tensor).to(tensors[0].device) for tensor in tensors]))
