"""The compiled ops of the momentum update, which check their tensors themselves.

Looking at each of a thousand tensors in Python takes longer than updating them. So an op is offered
the whole list, and declines it, having written nothing, if there is anything in it that it cannot
take: a second device, a layout or dtype that does not match, or overlapping memory.
"""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops.reference.merged_momentum import Rule, Slot


def _define(name: str, arguments: str) -> Callable[..., bool]:
    torch.library.define(f"fusezoo::{name}", f"({arguments}) -> bool")
    # One sparse tensor, or one on a device with no kernel, sends the whole call to these.
    for key in ("CompositeExplicitAutograd", "Functionalize"):
        torch.library.impl(f"fusezoo::{name}", key, lambda *_: False)
    op: Callable[..., bool] = getattr(torch.ops.fusezoo, name).default
    return op


_try_gradient_norm_ = _define("try_gradient_norm_", "Tensor(a!) norm, Tensor[] grads")
_try_merged_momentum_ = _define(
    "try_merged_momentum_",
    "Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] velocities, Tensor(c!)[] masters, "
    "int[] master_owners, float[] lrs, Tensor? device_lrs, float[] weight_decays, "
    "bool follow_params, float rescale_grad, float max_grad_norm, Tensor? grad_norm, "
    "Tensor? grad_scale, Tensor? found_inf, float momentum, float dampening, bool nesterov",
)


class Batch(NamedTuple):
    """Many slots, stored by column."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    velocities: Sequence[Tensor]  # one for each parameter, or none at all
    masters: dict[int, Tensor]  # by the position of their parameter, in order
    lrs: Sequence[float] | Tensor  # one, or one for each parameter
    weight_decays: Sequence[float]  # likewise

    @staticmethod
    def of(slots: Sequence[Slot]) -> "Batch":
        params, grads, velocities, masters, lrs, weight_decays = zip(*slots, strict=True)
        return Batch(
            params,
            grads,
            () if velocities[0] is None else velocities,
            {index: master for index, master in enumerate(masters) if master is not None},
            torch.stack(lrs) if isinstance(lrs[0], Tensor) else lrs,
            weight_decays,
        )

    def slots(self) -> list[Slot]:
        return [
            Slot(
                param,
                self.grads[index],
                self.velocities[index] if self.velocities else None,
                self.masters.get(index),
                self.lrs[index % len(self.lrs)],
                self.weight_decays[index % len(self.weight_decays)],
            )
            for index, param in enumerate(self.params)
        ]


def _use_kernel(tensors: Sequence[Tensor]) -> bool:
    by_type: dict[type, Tensor] = dict(zip(map(type, tensors), tensors, strict=True))
    # Setting a velocity to None is how users of SGD reset it.
    return bool(tensors) and NoneType not in by_type and use_kernel(tensors[0], *by_type.values())


def try_update_(batch: Batch, rule: Rule) -> bool:
    """Update the whole batch in one kernel call, or do nothing and return False."""
    params, grads, velocities, masters, lrs, weight_decays = batch
    written = [*params, *velocities, *masters.values()]
    if not _use_kernel([*written, *grads]):
        return False
    device = params[0].device
    done = _try_merged_momentum_(
        params,
        grads,
        velocities,
        list(masters.values()),
        list(masters),
        () if isinstance(lrs, Tensor) else lrs,
        lrs.to(device, torch.float64) if isinstance(lrs, Tensor) else None,
        weight_decays,
        rule.follow_params,
        rule.rescale_grad,
        rule.max_grad_norm,
        None if rule.grad_norm is None else rule.grad_norm.to(device, torch.float64),
        None if rule.grad_scale is None else rule.grad_scale.to(device, torch.float32),
        None if rule.found_inf is None else rule.found_inf.to(device, torch.float32),
        rule.momentum,
        rule.dampening,
        rule.nesterov,
    )
    if done:
        increment_version(written)
    return done


def try_norm(tensors: Sequence[Tensor]) -> Tensor | None:
    """The float64 2-norm of all elements of all tensors, if one kernel call can take them."""
    if not _use_kernel(tensors):
        return None
    norm = torch.empty((), dtype=torch.float64, device=tensors[0].device)
    return norm if _try_gradient_norm_(norm, tensors) else None
