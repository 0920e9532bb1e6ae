"""A training step of whole models, stock and swapped: 4 layers, width 256, batch 8 x 128."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.case import OURS, Case, Contest, fusion_alone, require_kernels
from fusezoo.layers import swap

LAYERS, WIDTH, HEADS, BATCH, LENGTH = 4, 256, 4, 8, 128
# Kept small, or the step would mostly measure the output projection.
VOCABULARY = 1000

_COMMON = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "intermediate_size": 4 * WIDTH,
}
_TEXT = {**_COMMON, "vocab_size": VOCABULARY}
_DECODER = {**_TEXT, "num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS, "use_cache": False}

Loss = Callable[[nn.Module], Tensor]


def _language_model(architecture: str, **config: Any) -> tuple[nn.Module, Loss]:
    cls = getattr(transformers, architecture)
    tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    return cls(cls.config_class(**config)), lambda model: model(tokens, labels=tokens).loss


def _vit() -> tuple[nn.Module, Loss]:
    # 11 x 11 patches and the class token: the nearest that a square image comes to LENGTH.
    config = transformers.ViTConfig(**_COMMON, image_size=88, patch_size=8, num_labels=10)
    images, labels = torch.randn(BATCH, 3, 88, 88), torch.randint(10, (BATCH,))
    model = transformers.ViTForImageClassification(config)
    return model, lambda model: model(images, labels=labels).loss


def _torch_stack(layer_class: Any, stack_class: Any, inputs: int) -> tuple[nn.Module, Loss]:
    model = stack_class(layer_class(WIDTH, HEADS, 4 * WIDTH, batch_first=True), LAYERS)
    target, *sources = torch.randn(1 + inputs, BATCH, LENGTH, WIDTH)
    return model, lambda model: nn.functional.mse_loss(model(*sources), target)


_BUILDERS: dict[str, Callable[[], tuple[nn.Module, Loss]]] = {
    "gpt2": lambda: _language_model(
        "GPT2LMHeadModel",
        n_layer=LAYERS,
        n_embd=WIDTH,
        n_head=HEADS,
        vocab_size=VOCABULARY,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    ),
    "bert": lambda: _language_model("BertForMaskedLM", **_TEXT),
    "roberta": lambda: _language_model("RobertaForMaskedLM", **_TEXT),
    "vit": _vit,
    "t5": lambda: _language_model(
        "T5ForConditionalGeneration",
        num_layers=LAYERS,
        d_model=WIDTH,
        num_heads=HEADS,
        d_ff=4 * WIDTH,
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
    ),
    "llama": lambda: _language_model("LlamaForCausalLM", **_DECODER),
    "gemma": lambda: _language_model("GemmaForCausalLM", **_DECODER),
    "torch-encoder": lambda: _torch_stack(nn.TransformerEncoderLayer, nn.TransformerEncoder, 1),
    "torch-decoder": lambda: _torch_stack(nn.TransformerDecoderLayer, nn.TransformerDecoder, 2),
}
_TARGETS = {"gpt2": 1.3, "bert": 1.08}


def _contest(name: str) -> Contest:
    """Two copies of a model, with its default dropout. A step includes SGD."""
    stock, loss_of = _BUILDERS[name]()
    swapped = copy.deepcopy(stock)
    swap(swapped)
    step = _stepper(swapped, loss_of)

    def check() -> None:
        with require_kernels():
            torch.testing.assert_close(loss_of(swapped.eval()), loss_of(stock.eval()))
        swapped.train()
        stock.train()

    return Contest(
        {OURS: step, "stock": _stepper(stock, loss_of)}, check, context=fusion_alone(step)
    )


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for name in _TARGETS if quick else _BUILDERS:
        group = f"swap {name}" if name in _TARGETS else "swap other models"
        yield Case(group, name, _TARGETS.get(name, 1.0), partial(_contest, name))


def _stepper(model: nn.Module, loss_of: Loss) -> Callable[[], Tensor]:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
