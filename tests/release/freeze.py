"""Stores what the installed fusezoo writes: `python -m tests.release.freeze`, once a release.

A release's folder is never edited or made again.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import fusezoo
from fusezoo import layers
from fusezoo.optim import MergedMomentum
from fusezoo.recipes.train import compose, main
from tests.release import surface, workloads

_GPT = (
    "model.depth=1 model.width=8 model.heads=2 model.context=8 data.path=text.txt "
    "data.batch_size=4 data.val_tokens=64 sample.length=8"
)
_SHORT = (
    "schedule.warmup_steps=2 trainer.max_steps=18 trainer.validate_every=6 "
    "trainer.accelerator=cpu trainer.enable_progress_bar=false"
)
RUNS = {
    "momentum": _GPT,
    "stock": f"{_GPT} layers=stock optim=sgd",
    "adamw": f"{_GPT} optim=adamw optim.lr=0.01 model.norm=rms model.dropout=0.1",
    "bf16": f"{_GPT} trainer.precision=bf16-true optim.lr=0.1",
    "bf16-adamw": f"{_GPT} trainer.precision=bf16-true optim=adamw optim.lr=0.01",
    "fermions": "experiment=fermions task.particles=2 model.width=8 sampler.walkers=16 "
    "sampler.moves=2 sampler.burn_in=4 sampler.measurements=4 optim.lr=0.01",
}
_STOP_AFTER = 3

_SIZES = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 11}
_SIZES |= {"max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "gpt2": (transformers.GPT2LMHeadModel, {}),
    "bert": (transformers.BertForMaskedLM, {"intermediate_size": 12}),
    "llama": (transformers.LlamaForCausalLM, {"intermediate_size": 12}),
}


def _train(folder, arguments):
    with mock.patch.object(sys, "argv", ["", *f"{arguments} {_SHORT} run_dir={folder}".split()]):
        try:
            main()
        except SystemExit as stop:
            if stop.code != 128 + signal.SIGTERM:
                raise
    Path(folder, ".lock").unlink(missing_ok=True)


def _stopping_early():
    steps = iter(range(1, 100))
    return register_optimizer_step_post_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGTERM) if next(steps) == _STOP_AFTER else None
    )


def freeze_runs():
    """Each run twice: stopped early, and unbroken."""
    words = ["the", "fused", "kernel", "adds", "a", "bias", "to", "each", "row", "once"]
    lines = (" ".join(random.Random(line).choices(words, k=8)) + ".\n" for line in range(30))
    Path("text.txt").write_text("".join(lines))
    for name, arguments in RUNS.items():
        with _stopping_early():
            _train(f"stopped/{name}", arguments)
        _train(f"finished/{name}", arguments)
        if name != "momentum":  # One of them is enough, and these files are the large ones.
            Path(f"finished/{name}/checkpoints/last.ckpt").unlink()
            Path(f"finished/{name}/checkpoints").rmdir()
        Path(f"finished/{name}/energy.png").unlink(missing_ok=True)


def freeze_optimizer():
    torch.manual_seed(0)
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    params = [nn.Parameter(torch.randn(3, 5).to(dtype)) for dtype in dtypes]
    groups = [
        {"params": params[:2], "nesterov": True, "weight_decay": 0.1, "rescale_grad": 0.5},
        {"params": params[2:], "dampening": 0.25, "maximize": True, "lr": torch.tensor(0.125)},
    ]
    optimizer = MergedMomentum(groups, lr=0.05, momentum=0.8, max_grad_norm=2.0)
    workloads.take_steps(optimizer)
    torch.save(optimizer, "optimizer/pickled.pt")
    torch.save({"params": params, "state_dict": optimizer.state_dict()}, "optimizer/before.pt")
    workloads.take_steps(optimizer)
    torch.save({"params": params, "state_dict": optimizer.state_dict()}, "optimizer/after.pt")


def freeze_models():
    torch.manual_seed(0)
    tokens, rows = torch.randint(1, 11, (2, 6)), torch.randn(2, 6, 8)
    models = {
        name: (cls(cls.config_class(**_SIZES, **options)), tokens)
        for name, (cls, options) in MODELS.items()
    }
    models["encoder"] = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu"), rows
    by_hand = [layers.FusedLayerNorm(8), layers.BiasGELU(8), layers.FusedDropout(0.1)]
    by_hand += [layers.FusedRMSNorm(8, 1e-5), layers.DetHead(8, 6)]
    models["layers"] = nn.Sequential(*by_hand), rows
    for name, (model, inputs) in models.items():
        for parameter in model.parameters():  # Biases of 0 would hide a term that went missing.
            parameter.data += 0.3 * torch.randn_like(parameter)
        model.eval()
        expected = workloads.results(model.double(), inputs)
        layers.swap(model.float())
        record = {"inputs": inputs, "float64": expected}
        record["kernels"] = sorted(workloads.kernels_in_training(model, inputs))
        model.zero_grad()
        torch.save({"model": model.eval(), **record}, f"models/{name}.pt")


def freeze_surface():
    choices = ["experiment=gpt", "experiment=nanogpt", "experiment=fermions", "optim=sgd"]
    choices += ["optim=adamw", "trainer=ddp", "trainer=fsdp", "data=shakespeare"]
    keys = {choice: sorted(workloads.leaves(compose(choice))) for choice in choices}
    sections = {"signatures": surface.signatures(), "config_keys": keys}
    parts = (
        f'"{title}": {{\n' + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in rows.items()) + "\n}"
        for title, rows in sections.items()
    )
    Path("surface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    release = Path(__file__).with_name(fusezoo.__version__)
    release.mkdir()
    os.chdir(release)  # Every stored path is relative.
    for folder in ("optimizer", "models"):
        Path(folder).mkdir()
    freeze_runs()
    freeze_optimizer()
    freeze_models()
    freeze_surface()
