import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from fusezoo.ops._core import native
from fusezoo.optim import MergedMomentum

pytestmark = pytest.mark.filterwarnings("ignore")


class Slope(lightning.LightningModule):
    """Its gradient is the batch, whatever the weights."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.zeros_(self.linear.weight)

    def training_step(self, batch):
        return self.linear(batch).sum()

    def configure_optimizers(self):
        return MergedMomentum(self.parameters(), lr=1, momentum=0.5, max_grad_norm=2.5)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_mixed_precision(precision, tmp_path):
    options = {"precision": precision}
    batches = [torch.tensor([[3.0, 4.0]])] * 2
    if precision == "16-mixed":
        # The first step overflows float16, and is skipped.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14)
        options = {"plugins": MixedPrecision(precision, "cpu", scaler)}
        batches.append(batches[0])
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, **quiet, **options
    )
    model, before = Slope(), native.kernel_calls()
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    assert (native.kernel_calls() - before)["merged_momentum", native.backend()] == 2
    assert model.linear.weight.flatten().tolist() == pytest.approx([-3.75, -5])
    assert trainer.optimizers[0].grad_norm == 5
