"""The LightningModule that every experiment extends."""

import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fusezoo.recipes.optimization import Optimization, Schedule
from fusezoo.recipes.settings import Config, RunSettings, TrainerSettings, read_section
from fusezoo.recipes.sharding import shard_like


class Recipe(LightningModule):
    """A model with its data. The config's `recipe` key names the subclass to train.

    A subclass builds `self.model` in its constructor and defines `make_batch`, `training_step`
    and `evaluate`. Batches, random numbers and the learning rate are functions of the step, so
    that a checkpoint needs none of them to continue bit for bit.
    """

    sections: ClassVar[tuple[str, ...]] = ()
    """The top-level config keys that the subclass reads; any other is refused as a typo."""
    resumable: ClassVar[tuple[str, ...]] = ()
    """Patterns of the subclass's own keys that may change when a run is resumed."""
    throughput_unit: ClassVar[str] = "steps/s"

    model: nn.Module
    items_per_step = 1
    """What one optimizer step adds to `throughput_unit`, over all processes."""
    data_digest = ""
    """Identifies the data; a run is not resumed on other data."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        # Plain containers only: a DictConfig would need unpickling, which `weights_only` refuses.
        self.save_hyperparameters({"config": config}, logger=False)
        self.config = config
        self.run_settings = RunSettings.read(config)
        self.trainer_settings = read_section(TrainerSettings, config, "trainer")
        self._schedule = read_section(Schedule, config, "schedule")
        self._recorded: dict[str, list[Tensor]] = {}
        self._restored_masters: list[Tensor] = []
        self.learning_rate = 0.0
        torch.manual_seed(self.run_settings.seed)

    def make_batch(self, step: int, part: int, parts: int) -> Any:
        """Share `part` of `parts` (processes times accumulation) of the batch for `step`."""
        raise NotImplementedError

    def evaluate(self) -> dict[str, float]:
        """Validation results, for the metrics and the summary. Runs on every process."""
        raise NotImplementedError

    def conclude(self, run_dir: Path) -> dict[str, Any]:
        """Final additions to the summary. Runs on every process; only the first may write."""
        return {}

    def check_split(self, parts: int) -> None:
        """Raise a RecipeError if a batch cannot be split into this many equal parts."""

    def shard_units(self) -> list[nn.Module]:
        """The submodules that FSDP gathers one at a time; the rest of the model is one more."""
        return []

    def record(self, **values: Tensor) -> None:
        """Log scalars from `training_step`, `train_loss` among them; a step's are averaged."""
        for name, value in values.items():
            self._recorded.setdefault(name, []).append(value.detach())

    def take_recorded(self) -> dict[str, float]:
        recorded, self._recorded = self._recorded, {}
        return {name: sum(map(float, values)) / len(values) for name, values in recorded.items()}

    def derive_seed(self, *purpose: object) -> int:
        """A seed of its own for each purpose, such as `("batch", step)`."""
        digest = hashlib.sha256(repr((self.run_settings.seed, *purpose)).encode()).digest()
        return int.from_bytes(digest[:7], "little")

    def train_dataloader(self) -> Iterator[int]:
        return itertools.count(self.global_step * self.trainer.accumulate_grad_batches)

    def on_before_batch_transfer(self, batch: int, dataloader_idx: int) -> Any:
        """Turn the loader's count into a batch; only now is it sure to be the next one."""
        trainer = self.trainer
        steps_done, micro_batch = divmod(batch, trainer.accumulate_grad_batches)
        factor = self._schedule.factor(steps_done, trainer.max_steps)
        self.learning_rate = self._optimization.set_hyperparameters(factor)

        part = micro_batch * trainer.world_size + trainer.global_rank
        seed = self.derive_seed("step", steps_done + 1, part)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)
        parts = trainer.accumulate_grad_batches * trainer.world_size
        return self.make_batch(steps_done + 1, part, parts)

    def configure_model(self) -> None:
        mesh = self.device_mesh
        if self.run_settings.compile:
            # In place, so that the state dict keeps its keys. FSDP's hooks stay outside the graph.
            for module in [self.model] if mesh is None else self.shard_units():
                module.compile()
        if mesh is not None:
            from torch.distributed.fsdp import fully_shard

            self.trainer.precision_plugin.convert_module(self.model)
            for module in [*self.shard_units(), self.model]:
                fully_shard(module, mesh=mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._optimization = Optimization(self.config["optim"], self.model.parameters())
        return self._optimization.optimizer

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # Lightning's `gradient_clip_val` is refused for an optimizer that unscales by itself.
        self._optimization.before_update()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["data_digest"] = self.data_digest
        checkpoint["master_weights"] = self._optimization.master_weights

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restored_masters = checkpoint["master_weights"]

    def on_train_start(self) -> None:
        # Lightning loads the module's part of a checkpoint before the optimizer exists.
        while self._restored_masters:
            saved = self._restored_masters.pop()
            master = self._optimization.master_weights[len(self._restored_masters)]
            master.copy_(shard_like(saved, master))
