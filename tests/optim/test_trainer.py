"""MergedAdamW in the transformers Trainer."""

import pytest
import torch

from fusezoo.ops._core import native
from fusezoo.optim import MergedAdamW

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

pytestmark = pytest.mark.filterwarnings("ignore")

LR, STEPS = 0.01, 4
WAYS = {
    "optimizers": lambda model, options: (MergedAdamW(model.parameters(), LR, **options), None),
    "optimizer_cls_and_kwargs": lambda _, options: (MergedAdamW, {"lr": LR, **options}),
}


def train(folder, dtype, way=None, options=None, resume=None, **arguments):
    """The weights at the end. With no `way`, the Trainer's own AdamW."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    arguments |= {"max_steps": STEPS, "save_steps": 2, "per_device_train_batch_size": 2}
    arguments |= {"learning_rate": LR, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    chosen = {way: WAYS[way](model, options)} if way else {}
    settings = transformers.TrainingArguments(folder, **arguments)
    transformers.Trainer(model, settings, train_dataset=rows, **chosen).train(resume)
    return model.state_dict()


@pytest.mark.parametrize("way", WAYS)
def test_follows_the_trainers_own_adamw_and_resumes_from_it(tmp_path, way):
    expected = train(tmp_path / "stock", torch.float64, max_grad_norm=0.1)
    options = {"weight_decay": 0, "max_grad_norm": 0.1}
    before = native.kernel_calls()
    found = train(tmp_path / "ours", torch.float64, way, options, max_grad_norm=0)
    assert (native.kernel_calls() - before)["gradient_norm", native.backend()] == STEPS
    assert (native.kernel_calls() - before)["merged_adamw", native.backend()] >= STEPS
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    if way == "optimizer_cls_and_kwargs":  # which has the Trainer's two groups
        halfway = str(tmp_path / "stock/checkpoint-2")
        found = train(tmp_path / "both", torch.float64, way, options, halfway, max_grad_norm=0)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_bfloat16_resumes_with_the_same_bits(tmp_path, way, stochastic):
    options = {"master_weights": not stochastic, "stochastic_rounding": stochastic}
    whole = train(tmp_path / "whole", torch.bfloat16, way, options)
    halfway = str(tmp_path / "whole/checkpoint-2")
    resumed = train(tmp_path / "resumed", torch.bfloat16, way, options, halfway)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
