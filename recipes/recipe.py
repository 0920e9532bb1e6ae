"""The LightningModule that every experiment extends."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn

from fusezoo.recipes.batches import StepData, batch_indices, derive_seed, share_of
from fusezoo.recipes.optimization import Optimization, Schedule
from fusezoo.recipes.settings import Config, RunSettings, TrainerSettings, read_section
from fusezoo.recipes.sharding import shard_like


class Recipe(LightningModule):
    """A task. The config's `recipe` key names the subclass to train.

    A subclass builds `self.model` in its constructor and defines `training_step`. Its batches come
    from `self.datamodule` or from `make_batch`, and it validates in `validation_step` or in
    `evaluate`. Random numbers and the learning rate are functions of the step, so that a checkpoint
    needs neither to continue bit for bit.
    """

    sections: ClassVar[tuple[str, ...]] = ()
    """The top-level config keys that the subclass reads; any other is refused as a typo."""
    resumable: ClassVar[tuple[str, ...]] = ()
    """Patterns of the subclass's own keys that may change when a run is resumed."""
    throughput_unit: ClassVar[str] = "steps/s"

    model: nn.Module
    datamodule: LightningDataModule | None = None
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
        self.trainer_settings = TrainerSettings.read(config)
        self._schedule = read_section(Schedule, config, "schedule")
        self._recorded: dict[str, list[Tensor]] = {}
        self._restored_masters: list[Tensor] = []
        self._prepared_batch: int | None = None
        self.learning_rate = 0.0
        torch.manual_seed(self.run_settings.seed)

    def make_batch(self, step: int, part: int, parts: int) -> Any:
        """Share `part` of `parts` (processes times accumulation) of the batch for `step`."""
        if not isinstance(self.datamodule, StepData):
            raise NotImplementedError
        return self.datamodule.batch(step, part, parts)

    def evaluate(self) -> dict[str, float]:
        """Validation results to log, from a loop of your own. Runs on every process."""
        return {}

    def conclude(self, run_dir: Path) -> dict[str, Any]:
        """Final additions to the summary. Runs on every process; only the first may write."""
        return {}

    def check_split(self, parts: int) -> None:
        """Raise a RecipeError if a batch cannot be split into this many equal parts."""

    def shard_units(self) -> list[nn.Module]:
        """The submodules that FSDP gathers one at a time; the rest of the model is one more."""
        return []

    def record(self, **values: Tensor) -> None:
        """`self.log` for `training_step`, of the mean over a step's batches and processes."""
        for name, value in values.items():
            self._recorded.setdefault(name, []).append(value.detach())

    def take_recorded(self) -> dict[str, float]:
        recorded, self._recorded = self._recorded, {}
        return {name: sum(map(float, values)) / len(values) for name, values in recorded.items()}

    def derive_seed(self, *purpose: object) -> int:
        """A seed of its own for each purpose, such as `("batch", step)`."""
        return derive_seed(self.run_settings.seed, *purpose)

    def prepare_for_batch(self, batch_idx: int) -> None:
        """Set the learning rate and seed torch, once for each training batch."""
        if batch_idx == self._prepared_batch:
            return
        self._prepared_batch = batch_idx
        step, part, _ = share_of(self.trainer, batch_idx)
        self._follow_schedule(step - 1)
        seed = self.derive_seed("step", step, part)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def _follow_schedule(self, steps_done: int) -> None:
        factor = self._schedule.factor(steps_done, self.trainer.max_steps)
        self.learning_rate = self._optimization.set_hyperparameters(factor)

    def train_dataloader(self) -> Iterable[Any]:
        return batch_indices(self.trainer)

    def val_dataloader(self) -> Iterable[Any]:
        return range(1)  # Lightning validates only where there is a batch.

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Calls `make_batch` here, since Lightning reads a loader one batch ahead."""
        if not self.trainer.training:
            return batch
        batch_idx = self.trainer.fit_loop.batch_idx + 1
        self.prepare_for_batch(batch_idx)
        if isinstance(batch, int) or type(self).make_batch is not Recipe.make_batch:
            return self.make_batch(*share_of(self.trainer, batch_idx))
        return batch

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Nothing, for a subclass that has `evaluate` instead."""

    def on_validation_epoch_end(self) -> None:
        with evaluating(self):
            results = self.evaluate()
        self.log_dict(exactly(results))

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
        self._follow_schedule(self.global_step)  # For callbacks that look before the first batch.
        # Lightning loads the module's part of a checkpoint before the optimizer exists.
        while self._restored_masters:
            saved = self._restored_masters.pop()
            master = self._optimization.master_weights[len(self._restored_masters)]
            master.copy_(shard_like(saved, master))


def exactly(values: Mapping[str, float]) -> dict[str, Tensor]:
    """For `self.log`, which would round a number to float32."""
    return {name: torch.tensor(float(value), dtype=torch.float64) for name, value in values.items()}


def uncompiled(recipe: Recipe) -> AbstractContextManager[Any]:
    """Outside training, each new shape would be compiled again, which costs more than it saves."""
    if recipe.run_settings.compile:
        return cast(AbstractContextManager[Any], torch.compiler.set_stance("force_eager"))
    return nullcontext()


@contextmanager
def evaluating(recipe: Recipe) -> Iterator[None]:
    """What Lightning sets up around a `validation_step`, for code outside one."""
    with torch.no_grad(), uncompiled(recipe), recipe.trainer.precision_plugin.val_step_context():
        yield
    for module in recipe.modules():
        if hasattr(module, "reshard"):  # With no backward, FSDP leaves the root gathered.
            module.reshard()  # type: ignore[operator]
