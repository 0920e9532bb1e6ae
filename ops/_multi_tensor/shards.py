"""The little that an update needs to know of DTensor."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed(tensor: Tensor) -> "TypeGuard[DTensor]":
    # Importing DTensor is slow, and fails where torch was built without torch.distributed.
    return hasattr(tensor, "placements")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, as an alias."""
    return tensor.to_local() if is_distributed(tensor) else tensor


def placed_like(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor`, split over the ranks the way `param` is."""
    if not is_distributed(param):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    if not is_distributed(tensor):
        return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
    if tensor.placements == param.placements:
        return tensor
    return tensor.redistribute(placements=param.placements)


def gather_over_shards(value: Tensor, like: "DTensor") -> Tensor:
    """Collect one scalar from each distinct shard of `like`, the same on every rank."""
    from torch.distributed.tensor import DTensor, Shard

    placements = [place if place.is_replicate() else Shard(0) for place in like.placements]
    return DTensor.from_local(value.reshape(1), like.device_mesh, placements).full_tensor()
