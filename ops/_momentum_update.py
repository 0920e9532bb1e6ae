"""Takes each tensor of a momentum update to a kernel or the reference, and the result back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusezoo.ops._momentum_checks import check_slots
from fusezoo.ops._momentum_shards import local, placed_like
from fusezoo.ops.reference import merged_momentum as reference
from fusezoo.ops.reference.merged_momentum import Rule, Slot


class Batch(NamedTuple):
    """Many slots, stored by column."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    velocities: Sequence[Tensor]  # one for each parameter, or none at all
    masters: dict[int, Tensor]  # by the position of their parameter
    lrs: Sequence[float] | Tensor  # one, or one for each parameter
    weight_decays: Sequence[float]  # likewise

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


def update_(batch: Batch, rule: Rule) -> None:
    """Check every tensor, then update them all, whatever their device, layout and dtype."""
    slots = batch.slots()
    check_slots(slots)
    for slot in slots:
        _update_one(_map(_as_real, _map(local, _placed(slot))), rule)


def _placed(slot: Slot) -> Slot:
    return slot._replace(grad=placed_like(slot.grad, slot.param))


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _map(convert: Callable[[Tensor], Tensor], slot: Slot) -> Slot:
    return Slot._make(convert(item) if isinstance(item, Tensor) else item for item in slot)


def _update_one(slot: Slot, rule: Rule) -> None:
    device = slot.written()[-1].device
    staged = _map(lambda tensor: tensor.to(device), slot._replace(grad=slot.grad.to_dense()))
    reference.update_(staged, rule.to(device))
    for target, result in zip(slot.written(), staged.written(), strict=True):
        if result is not target:
            target.copy_(result)
