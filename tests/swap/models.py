"""Tiny real models, and ways to compare a swapped one with its stock twin."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from torch import nn

from fusezoo.layers._swap import swap
from fusezoo.ops._core import native

WIDTH, VOCABULARY = 32, 50
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": WIDTH,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
_TEXT = {**_SIZES, "vocab_size": VOCABULARY, "max_position_embeddings": 32}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16}
_GPT2 = {"n_layer": 2, "n_embd": WIDTH, "n_head": 2, "n_positions": 32, "vocab_size": VOCABULARY}
_T5 = {"num_layers": 2, "d_model": WIDTH, "num_heads": 2, "d_kv": 16, "d_ff": 48}
ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", {**_GPT2, "bos_token_id": 0, "eos_token_id": 0}),
    "bert": ("BertForMaskedLM", _TEXT),
    "roberta": ("RobertaForMaskedLM", _TEXT),
    "vit": ("ViTForImageClassification", {**_SIZES, "image_size": 8, "patch_size": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {**_T5, "vocab_size": VOCABULARY, "decoder_start_token_id": 0},
    ),
    "llama": ("LlamaForCausalLM", _DECODER),
    "gemma": ("GemmaForCausalLM", _DECODER),
}
NAMES = [*ARCHITECTURES, "encoder", "pre-norm-encoder", "decoder"]

_GROUPED = {**_DECODER, "num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": None}
_RELATIVES = {
    **{name.lower(): (f"{name}ForCausalLM", _GROUPED) for name in ("Mistral", "Qwen2", "Qwen3")},
    **{name.lower(): (f"{name}ForCausalLM", _GROUPED) for name in ("Gemma2", "Olmo2")},
    "granite": ("GraniteForCausalLM", {**_GROUPED, "residual_multiplier": 0.3}),
    "phi3": ("Phi3ForCausalLM", {**_GROUPED, "partial_rotary_factor": 0.75}),
    "gated-t5": (
        ARCHITECTURES["t5"][0],
        ARCHITECTURES["t5"][1] | {"feed_forward_proj": "gated-gelu"},
    ),
}
FAMILY = ["llama", "gemma", *_RELATIVES]
ARCHITECTURES |= _RELATIVES


def build(name, **overrides):
    """A model in eval mode, and keyword arguments for it."""
    torch.manual_seed(0)
    model, inputs = (_transformers if name in ARCHITECTURES else _torch)(name, overrides)
    return randomize_vectors(model).eval(), inputs


def randomize_vectors(model):
    """Biases of 0 and norm weights of 1 would hide a term that went missing."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def _transformers(name, overrides):
    architecture, config = ARCHITECTURES[name]
    cls = getattr(transformers, architecture)
    model = cls(cls.config_class(**config | overrides))
    if name == "vit":
        return model, {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    tokens = torch.randint(3, VOCABULARY, (2, 7))
    mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


def _torch(name, overrides):
    sizes = {"d_model": WIDTH, "nhead": 2, "dim_feedforward": 48, "batch_first": True}
    source = torch.randn(2, 7, WIDTH)
    if name == "decoder":
        layer = nn.TransformerDecoderLayer(**sizes | overrides)
        return nn.TransformerDecoder(layer, 2), {"tgt": source, "memory": torch.randn(2, 5, WIDTH)}
    pre_norm = name == "pre-norm-encoder"
    options = {"norm_first": pre_norm, "activation": nn.GELU() if pre_norm else "gelu"}
    layer = nn.TransformerEncoderLayer(**sizes | options | overrides)
    padding = torch.tensor([[False] * 7, [False] * 5 + [True] * 2])
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not pre_norm)
    return model, {"src": source, "src_key_padding_mask": padding}


class LowRank(nn.Module):
    """As in LoRA libraries, it exposes the wrapped layer's weight and bias."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        shape = base.weight.shape[::-1] if isinstance(base, nn.Linear) else base.weight.shape
        update = torch.linspace(-0.1, 0.1, shape[0] * shape[1], dtype=base.weight.dtype)
        self.update = nn.Parameter(update.view(shape))

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, input):
        return self.base(input) + input @ self.update


def wrap(model, path):
    model.set_submodule(path, LowRank(model.get_submodule(path)))


def twins(name, **overrides):
    """The stock model, a swapped copy, and their inputs."""
    stock, inputs = build(name, **overrides)
    swapped = copy.deepcopy(stock)
    swap(swapped)
    return stock, swapped, inputs


def main_output(output):
    return output if isinstance(output, torch.Tensor) else output.logits


def results(model, inputs):
    """The output, and the gradient of each parameter."""
    model.zero_grad()
    dtype, device = next((p.dtype, p.device) for p in model.parameters())
    inputs = {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in inputs.items()}
    output = main_output(model(**inputs))
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(upstream.to(output))
    named = {"output": output, **{name: p.grad for name, p in model.named_parameters()}}
    return {name: t.detach().double().cpu() for name, t in named.items() if t is not None}


def assert_same_results(actual, expected, tolerance=1e-4):
    """Holds each tensor to its own size, so that a small gradient cannot hide under a large one."""
    assert actual.keys() == expected.keys()
    # Some gradients, such as a key bias's, are zero but for the rounding of the large ones.
    floor = 1e-8 * max(tensor.abs().max() for tensor in expected.values())
    for name, exact in expected.items():
        assert actual[name].shape == exact.shape, name
        bound = tolerance * exact.abs().max() + floor
        error = (actual[name] - exact).abs().max()
        assert error <= bound, f"{name} is off by {error:.1e}, and may be by {bound:.1e}"


def assert_matches_float64(swapped, stock, inputs):
    assert_same_results(results(swapped, inputs), results(stock.double(), inputs))


@contextmanager
def without_kernels():
    """As on a device that has no library."""
    with mock.patch.dict(native.active, clear=True):
        yield


def classes(model):
    return [type(module) for module in model.modules()]


@contextmanager
def kernels_run():
    """Yields a dict that, after the block, counts the forward kernels by name."""
    before = native.kernel_calls().copy()
    counts = {}
    yield counts
    for (name, _), count in (native.kernel_calls() - before).items():
        if not name.endswith(("backward", "mask")):
            counts[name.removesuffix("_forward")] = count
