"""The global gradient norm that an update clips by."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fusezoo.ops._multi_tensor import reference
from fusezoo.ops._multi_tensor.kernels import try_norm
from fusezoo.ops._multi_tensor.shards import gather_over_shards, is_distributed, local, placed_like


def gradient_norm(params: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
    """The 2-norm of all `grads`, over all ranks where they are sharded."""
    if (norm := try_norm(grads)) is not None:
        return norm

    kinds: dict[Hashable, list[Tensor]] = {}
    for param, given in zip(params, grads, strict=True):
        grad = placed_like(given, param)
        sharding = (grad.device_mesh, grad.placements) if is_distributed(grad) else None
        kinds.setdefault((grad.device, sharding), []).append(grad)

    norms = []
    for alike in kinds.values():
        norm = combined_norm([_stored_values(local(grad)) for grad in alike])
        norms.append(gather_over_shards(norm, alike[0]) if is_distributed(alike[0]) else norm)
    return combined_norm([norm.to(grads[0].device) for norm in norms])


def combined_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of all elements of some plain tensors."""
    if (norm := try_norm(tensors)) is not None:
        return norm
    return reference.norm(torch.stack([reference.norm(t).to(tensors[0].device) for t in tensors]))


def _stored_values(grad: Tensor) -> Tensor:
    if grad.is_sparse:
        grad = grad.coalesce().values()
    return (torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).contiguous()
