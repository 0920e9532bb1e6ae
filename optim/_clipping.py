"""The global gradient norm of a step, wherever the rest of the model's parameters are."""

import inspect
import traceback
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusezoo.ops._core import private
from fusezoo.ops._multi_tensor.norm import combined_norm, gradient_norm
from fusezoo.optim._groups import Group, Work

# These hand an optimizer a part of the model and leave no mark on it or on the parameters, so the
# only sign of one is that it calls the constructor.
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_OUT_OF_REACH = {
    "torch.distributed.optim.apply_optimizer_in_backward": "an optimizer that runs in backward",
    "torch.distributed.optim.optimizer": "DistributedOptimizer",
    "torch.distributed._shard.sharded_optim.api": "ShardedOptimizer",
}


class Clipping:
    """Measures the norm over all ranks, or refuses to. A DTensor knows its ranks by itself."""

    _obstacle: str | None = None
    _peers: tuple[Any, torch.device] | None = None

    @classmethod
    def around_caller(cls) -> "Clipping":
        """For the optimizer whose constructor is running."""
        self = cls()
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            module = frame.f_globals.get("__name__", "")
            self._obstacle = self._obstacle or _OUT_OF_REACH.get(module)
            if module == _ZERO and (zero := frame.f_locals.get("self")) is not None:
                params = (param for group in zero.param_groups for param in group["params"])
                self._peers = zero.process_group, next(params).device
        return self

    def check(self, groups: Iterable[Group]) -> None:
        """Raise if some group clips, and the rest of the norm cannot be had."""
        clipping = [group for group in groups if group["max_grad_norm"] is not None]
        if clipping and self._obstacle:
            raise ValueError(
                f"max_grad_norm must be None under {self._obstacle}, which shows each optimizer "
                "only a part of the gradients"
            )
        flattened = (private.is_flattened_by_fsdp(p) for group in clipping for p in group["params"])
        if any(flattened) and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                "max_grad_norm must be None under FullyShardedDataParallel, which hides the other "
                "shards: call its clip_grad_norm_ before the step, or shard with fully_shard"
            )

    def norm(self, works: list[Work], grad_scale: Tensor | None) -> Tensor | None:
        """The norm of the unscaled and rescaled gradients of `works`, all of which clip."""
        by_rescale: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
        for work in works:
            if work.params:
                params, grads = by_rescale.setdefault(abs(work.rescale_grad), ([], []))
                params += work.params
                grads += work.grads
        norms = []
        for rescale, (params, grads) in by_rescale.items():
            norm = gradient_norm(params, grads)
            norms.append(norm if rescale == 1 else norm * rescale)
        if self._peers is not None:
            norms = _from_every_rank(norms, *self._peers)
        if not norms:
            return None
        norm = norms[0] if len(norms) == 1 else combined_norm(norms)
        return norm if grad_scale is None else norm / grad_scale.to(norm.device).reshape(())


def _from_every_rank(norms: list[Tensor], ranks: Any, device: torch.device) -> list[Tensor]:
    """A rank with no gradients takes part too, or the others would wait for it."""
    nothing = torch.zeros((), dtype=torch.float64, device=device)
    own = combined_norm([nothing, *(norm.to(device) for norm in norms)])
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(ranks))]
    dist.all_gather(gathered, own, group=ranks)
    return gathered
