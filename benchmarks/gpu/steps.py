"""Whole training steps of models at their published sizes, stock and swapped."""

import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import OURS, Case, Contest, require_kernels
from benchmarks.gpu.report import WHOLE_STEP
from fusezoo.layers import swap
from fusezoo.optim import MergedAdamW

Loss = Callable[[nn.Module], Tensor]
Builder = Callable[[int, int, int], tuple[nn.Module, Loss]]  # of layers, batch and length


def _torch_encoder(layers: int, batch: int, length: int) -> tuple[nn.Module, Loss]:
    layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    source, target = torch.randn(2, batch, length, 768)
    model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return model, lambda model: nn.functional.mse_loss(model(source).float(), target)


def _language_model(
    architecture: str, config: dict[str, Any], layers: int, batch: int, length: int
) -> tuple[nn.Module, Loss]:
    cls = getattr(importlib.import_module("transformers"), architecture)
    model = cls(cls.config_class(**config, num_hidden_layers=layers, use_cache=False))
    tokens = torch.randint(3, model.config.vocab_size, (batch, length))
    return model, lambda model: model(tokens, labels=tokens).loss


_TINY_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
_MODELS: dict[str, tuple[Builder, int, int, int]] = {
    "nn.TransformerEncoder 85M": (_torch_encoder, 12, 32, 512),
    "GPT-2 124M": (partial(_language_model, "GPT2LMHeadModel", {}), 12, 16, 1024),
    "BERT 110M": (partial(_language_model, "BertForMaskedLM", {}), 12, 32, 512),
    "Llama 1.1B": (partial(_language_model, "LlamaForCausalLM", _TINY_LLAMA), 22, 8, 1024),
}


def _stepper(
    model: nn.Module, loss_of: Loss, optimizer: torch.optim.Optimizer
) -> Callable[[], None]:
    def step() -> None:
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _contest(build: Callable[[], tuple[nn.Module, Loss]], device: torch.device) -> Contest:
    with device:
        stock, plain_loss_of = build()
    swapped = copy.deepcopy(stock)
    swap(swapped, loss=True)
    loss_of = torch.autocast(device.type, torch.bfloat16)(plain_loss_of)

    def check() -> None:
        # Without dropout, whose masks differ.
        with require_kernels():
            found, expected = (loss_of(model.eval()).item() for model in (swapped, stock))
        torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
        swapped.train()
        stock.train()

    runs = {
        OURS: _stepper(swapped, loss_of, MergedAdamW(swapped.parameters(), 1e-5)),
        "eager": _stepper(stock, loss_of, torch.optim.AdamW(stock.parameters(), 1e-5, fused=True)),
    }
    return Contest(runs, check)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for name, (build, *size) in _MODELS.items():
        layers, batch, length = (1, 1, 4) if quick else size
        contest = partial(_contest, partial(build, layers, batch, length), device)
        yield Case(WHOLE_STEP, f"{name}, {batch} x {length} tokens", 1.0, contest)
