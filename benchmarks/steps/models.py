"""The models, with random weights, their real vocabularies and their default dropout."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

LAYERS, BATCH, LENGTH, HEAD_SIZE = 4, 4, 256, 64

Loss = Callable[[nn.Module], Tensor]
Built = tuple[nn.Module, Loss]


@dataclass(frozen=True)
class Model:
    title: str
    build: Callable[[int], Built] | None  # of a width; None for the recipe, which has its own step
    is_default: bool = True


def _transformers(architecture: str, **config: Any) -> Any:
    cls = getattr(importlib.import_module("transformers"), architecture)
    return cls(cls.config_class(**config))


def _sizes(width: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": LAYERS,
        "hidden_size": width,
        "num_attention_heads": width // HEAD_SIZE,
    }


def _language_model(
    architecture: str, shape: tuple[int, int] = (BATCH, LENGTH), scored: float = 1, **config: Any
) -> Built:
    model = _transformers(architecture, use_cache=False, **config)
    tokens = torch.randint(3, model.config.vocab_size, shape)
    labels = tokens.masked_fill(torch.rand(shape) >= scored, -100)
    return model, lambda model: model(input_ids=tokens, labels=labels).loss


def _gated(architecture: str, width: int, dtype: torch.dtype = torch.float32) -> Built:
    model, loss_of = _language_model(
        architecture,
        **_sizes(width),
        intermediate_size=round(8 / 3 * width / 64) * 64,
        num_key_value_heads=width // HEAD_SIZE,
        head_dim=HEAD_SIZE,
    )
    for parameter in model.parameters():  # as `from_pretrained` does, it leaves the angles alone
        parameter.data = parameter.data.to(dtype)
    return model, loss_of


def _smollm2(_: int) -> Built:
    return _language_model(
        "LlamaForCausalLM",
        (1, 512),
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    )


def _masked(architecture: str, width: int) -> Built:
    return _language_model(architecture, scored=0.15, **_sizes(width), intermediate_size=4 * width)


def _t5(width: int) -> Built:
    sizes = {**_sizes(width), "d_ff": 4 * width, "decoder_start_token_id": 0}
    return _language_model("T5ForConditionalGeneration", (BATCH, LENGTH), 1, **sizes)


def _vit(width: int) -> Built:
    sizes = {**_sizes(width), "intermediate_size": 4 * width, "num_labels": 1000}
    model = _transformers("ViTForImageClassification", **sizes)
    images, labels = torch.randn(5, 3, 224, 224), torch.randint(1000, (5,))  # 197 tokens each
    return model, lambda model: model(images, labels=labels).loss


def _torch_stack(layer: Any, stack: Any, inputs: int, width: int) -> Built:
    model = stack(layer(width, width // HEAD_SIZE, 4 * width, batch_first=True), LAYERS)
    target, *sources = torch.randn(1 + inputs, BATCH, LENGTH, width)
    return model, lambda model: nn.functional.mse_loss(model(*sources), target)


_encoder = partial(_torch_stack, nn.TransformerEncoderLayer, nn.TransformerEncoder, 1)
_decoder = partial(_torch_stack, nn.TransformerDecoderLayer, nn.TransformerDecoder, 2)

MODELS = {
    "llama": Model("Llama", partial(_gated, "LlamaForCausalLM")),
    "llama-bf16": Model(
        "Llama, bfloat16", partial(_gated, "LlamaForCausalLM", dtype=torch.bfloat16)
    ),
    "gpt2": Model("GPT-2", lambda width: _language_model("GPT2LMHeadModel", **_sizes(width))),
    "bert": Model("BERT", partial(_masked, "BertForMaskedLM")),
    "smollm2": Model("SmolLM2-135M", _smollm2),
    "vit": Model("ViT", _vit),
    "recipe": Model("Default recipe", None),
    "roberta": Model("RoBERTa", partial(_masked, "RobertaForMaskedLM"), is_default=False),
    "gemma": Model("Gemma", partial(_gated, "GemmaForCausalLM"), is_default=False),
    "t5": Model("T5", _t5, is_default=False),
    "encoder": Model("nn.TransformerEncoder", _encoder, is_default=False),
    "decoder": Model("nn.TransformerDecoder", _decoder, is_default=False),
}
