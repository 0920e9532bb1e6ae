"""Takes each tensor of a momentum update to a kernel or the reference, and the result back."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusezoo.ops._core.layouts import memory_order
from fusezoo.ops._momentum_checks import check_slots
from fusezoo.ops._momentum_kernels import Batch, try_update_
from fusezoo.ops._momentum_shards import is_distributed, local, placed_like
from fusezoo.ops.reference import merged_momentum as reference
from fusezoo.ops.reference.merged_momentum import Rule, Slot


def update_(batch: Batch, rule: Rule) -> None:
    """Update every tensor in place, whatever its device, layout and dtype, or none and raise."""
    if try_update_(batch, rule):
        return
    if any(map(is_distributed, batch.params)):
        update_(_shards_of(batch), rule)
        # A DTensor counts its versions apart from its shard.
        increment_version([*batch.params, *batch.velocities, *batch.masters.values()])
        return
    slots = batch.slots()
    check_slots(slots)

    ready: dict[torch.device, list[Slot]] = {}
    for given in slots:
        if _moves_few_rows(given):
            reference.sparse_update_(given, rule.to(given.param.device))
        elif _is_ready(slot := _plain(given)):
            ready.setdefault(slot.param.device, []).append(slot)
        else:
            _update_through_copies(slot, rule)
    for together in ready.values():
        if not try_update_(Batch.of(together), rule):
            for slot in together:
                _update_through_copies(slot, rule)


def _shards_of(batch: Batch) -> Batch:
    return batch._replace(
        params=list(map(local, batch.params)),
        grads=list(map(local, map(placed_like, batch.grads, batch.params))),
        velocities=list(map(local, batch.velocities)),
        masters={index: local(master) for index, master in batch.masters.items()},
    )


def _map(convert: Callable[[Tensor], Tensor], slot: Slot) -> Slot:
    param, grad, velocity, master, lr, weight_decay = slot
    velocity = None if velocity is None else convert(velocity)
    master = None if master is None else convert(master)
    return Slot(convert(param), convert(grad), velocity, master, lr, weight_decay)


def _moves_few_rows(slot: Slot) -> bool:
    is_plain_sgd = slot.velocity is None and slot.master is None and slot.weight_decay == 0
    is_wide = slot.param.element_size() > 2  # 16 bits would be rounded twice
    return is_plain_sgd and is_wide and slot.grad.is_sparse and slot.grad.sparse_dim() > 0


def _plain(slot: Slot) -> Slot:
    """Real aliases of what is written, with a dense gradient no narrower than its param."""
    param, grad = slot.param, slot.grad
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if grad.dtype != param.dtype:
        grad = grad.to(torch.promote_types(grad.dtype, param.dtype))
    slot = slot._replace(grad=grad.resolve_conj())
    return _map(torch.view_as_real, slot) if param.is_complex() else slot


def _is_ready(slot: Slot) -> bool:
    """Whether the tensors are on one device and fill their memory in the same order."""
    if not slot.param.is_contiguous():
        order = memory_order(slot.param)
        slot = _map(lambda tensor: tensor.permute(order), slot)
    device = slot.param.device
    return all(t.is_contiguous() and t.device == device for t in (slot.grad, *slot.written()))


def _update_through_copies(slot: Slot, rule: Rule) -> None:
    """Update one tensor where its state is. Only what does not match that state is copied."""
    state = slot.written()[-1]
    if not state.is_contiguous():
        order = memory_order(state)
        slot = _map(lambda tensor: tensor.permute(order), slot)
    staged = _map(lambda tensor: tensor.to(state.device).contiguous(), slot)
    if isinstance(slot.lr, Tensor):
        staged = staged._replace(lr=slot.lr.to(state.device))
    if not try_update_(Batch.of([staged]), rule):
        reference.update_(staged, rule.to(state.device))
    for target, result in zip(slot.written(), staged.written(), strict=True):
        if result is not target:
            target.copy_(result)
