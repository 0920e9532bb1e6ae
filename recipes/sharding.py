"""FSDP2 with the same checkpoint file as one process, so that either can resume the other."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer


def shard_like(whole: Tensor, template: Tensor) -> Tensor:
    """This process's share of `whole`, if `template` is sharded and has its shape."""
    if not isinstance(template, DTensor) or whole.shape != template.shape:
        return whole
    return distribute_tensor(whole, template.device_mesh, template.placements, src_data_rank=None)


class ShardedStrategy(ModelParallelStrategy):
    """Pure data parallelism over every process.

    The base class saves and loads through torch.distributed.checkpoint, which takes a dummy
    optimizer step to find the state's layout and ignores `weights_only`.
    """

    def __init__(self, world_size: int) -> None:
        super().__init__(data_parallel_size=world_size, tensor_parallel_size=1)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return Strategy.lightning_module_state_dict(self)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        def gather(shard: DTensor) -> Tensor | None:
            whole = shard.full_tensor()
            return whole.cpu() if self.is_global_zero else None

        Strategy.save_checkpoint(self, apply_to_collection(checkpoint, DTensor, gather), filepath)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        current = self.lightning_module.state_dict()
        saved = checkpoint["state_dict"]
        shards = {key: shard_like(value, current[key]) for key, value in saved.items()}
        self.lightning_module.load_state_dict(shards, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state = {
                index: apply_to_collection(entry, Tensor, shard_like, parameters[index])
                for index, entry in saved["state"].items()
            }
            optimizer.load_state_dict({**saved, "state": state})
