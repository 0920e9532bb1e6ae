"""Takes each tensor of an update to a kernel or the reference, and the result back."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusezoo.ops._core.layouts import memory_order
from fusezoo.ops._multi_tensor import reference
from fusezoo.ops._multi_tensor.batch import Batch, Slot, Step
from fusezoo.ops._multi_tensor.checks import check_slots
from fusezoo.ops._multi_tensor.kernels import try_update_
from fusezoo.ops._multi_tensor.shards import is_distributed, local, placed_like


def update_(batch: Batch, step: Step) -> None:
    """Update every tensor in place, whatever its device, layout and dtype, or none and raise."""
    if try_update_(batch, step):
        return
    if any(map(is_distributed, batch.params)):
        update_(_shards_of(batch), step)
        # A DTensor counts its versions apart from its shard.
        increment_version(batch.written())
        return
    slots = batch.slots()
    check_slots(slots, step.rule.state_names)

    ready: dict[torch.device, list[Slot]] = {}
    for given in slots:
        if _moves_few_rows(given):
            reference.sparse_update_(given, step.to(given.param.device))
        elif _is_ready(slot := _plain(given)):
            ready.setdefault(slot.param.device, []).append(slot)
        else:
            _update_through_copies(slot, step)
    for together in ready.values():
        if not try_update_(Batch.of(together), step):
            for slot in together:
                _update_through_copies(slot, step)


def _shards_of(batch: Batch) -> Batch:
    return batch._replace(
        params=list(map(local, batch.params)),
        grads=list(map(local, map(placed_like, batch.grads, batch.params))),
        states=list(map(local, batch.states)),
        masters={index: local(master) for index, master in batch.masters.items()},
    )


def _moves_few_rows(slot: Slot) -> bool:
    is_stateless = not slot.states and slot.master is None and slot.weight_decay == 0
    is_wide = slot.param.element_size() > 2  # 16 bits would be rounded twice
    return is_stateless and is_wide and slot.grad.is_sparse and slot.grad.sparse_dim() > 0


def _plain(slot: Slot) -> Slot:
    """Real aliases of what is written, with a dense gradient no narrower than its param."""
    param, grad = slot.param, slot.grad
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if grad.dtype != param.dtype:
        grad = grad.to(torch.promote_types(grad.dtype, param.dtype))
    slot = slot._replace(grad=grad.resolve_conj())
    return slot.map(torch.view_as_real) if param.is_complex() else slot


def _is_ready(slot: Slot) -> bool:
    """Whether the tensors are on one device and fill their memory in the same order."""
    if not slot.param.is_contiguous():
        order = memory_order(slot.param)
        slot = slot.map(lambda tensor: tensor.permute(order))
    device = slot.param.device
    return all(t.is_contiguous() and t.device == device for t in (slot.grad, *slot.written()))


def _update_through_copies(slot: Slot, step: Step) -> None:
    """Update one tensor where its state is. Only what does not match that state is copied."""
    state = slot.written()[-1]
    if not state.is_contiguous():
        order = memory_order(state)
        slot = slot.map(lambda tensor: tensor.permute(order))
    staged = slot.map(lambda tensor: tensor.to(state.device).contiguous())
    if isinstance(slot.lr, Tensor):
        staged = staged._replace(lr=slot.lr.to(state.device))
    if not try_update_(Batch.of([staged]), step):
        reference.update_(staged, step.to(state.device))
    for target, result in zip(slot.written(), staged.written(), strict=True):
        if result is not target:
            target.copy_(result)
