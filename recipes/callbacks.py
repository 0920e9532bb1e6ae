"""Lightning callbacks for people who bring their own LightningModule."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info

from fusezoo.layers._swap import SwapReport, swap


class SwapLayers(Callback):
    """Calls `fusezoo.layers.swap` on the LightningModule before it trains, tests or predicts.

    Args:
        example_inputs: Arguments for the module's `forward`, with which the swap is checked.
        blocks: Also fuse known blocks.
        loss: Also fuse a language model's output layer with its cross-entropy.

    Attributes:
        report: The report of the latest swap that changed something, or None before the first.
    """

    def __init__(
        self, *, example_inputs: Any = None, blocks: bool = True, loss: bool = False
    ) -> None:
        self.example_inputs = example_inputs
        self.blocks = blocks
        self.loss = loss
        self.report: SwapReport | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Sharding takes over the classes of blocks, so there the swap has to come first. Otherwise
        # it waits for the layers that `configure_model` builds, and for the move to the device.
        if _shards(trainer):
            self._swap(pl_module, self.example_inputs)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module, None if _shards(trainer) else self.example_inputs)

    on_test_start = on_predict_start = on_fit_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_fit_start(trainer, pl_module)

    def _swap(self, module: LightningModule, example_inputs: Any) -> None:
        inputs = move_data_to_device(example_inputs, module.device)
        report = swap(module, example_inputs=inputs, blocks=self.blocks, loss=self.loss)
        if report.swapped or self.report is None:
            self.report = report
            rank_zero_info(str(report))


def _shards(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)
