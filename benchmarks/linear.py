"""Plain linear layers of a swapped model against stock, from one decoded token to a full batch."""

import copy
import importlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.case import OURS, Case, Contest
from fusezoo.layers import swap

# Rows, inputs and outputs.
_TRAINING = ((8, 576, 1536), (64, 256, 256), (512, 576, 1536), (1024, 256, 1024), (64, 384, 32000))
_DECODING = ((1, 576, 1536), (1, 2048, 2048), (8, 576, 1536), (32, 2048, 2048), (128, 576, 1536))
# The parameters' dtype, and whether autocast is on.
_PRECISIONS = {
    "float32": (torch.float32, False),
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "autocast": (torch.float32, True),
}
# Where torch keeps the product, the two run the same code and differ by the noise of timing.
_TIE = 0.95


def _run(model: nn.Module, input: Tensor, grad: Tensor | None, autocast: bool) -> list[Tensor]:
    with torch.set_grad_enabled(grad is not None), torch.autocast("cpu", enabled=autocast):
        output = model(input)
    if grad is None:
        return [output]
    return [output, *torch.autograd.grad(output, (input, *model.parameters()), grad.to(output))]


def _contest(precision: str, trains: bool, rows: int, inputs: int, outputs: int) -> Contest:
    dtype, autocast = _PRECISIONS[precision]
    stock = nn.Sequential(nn.Linear(inputs, outputs, dtype=dtype))
    swapped = copy.deepcopy(stock)
    swap(swapped)
    input = torch.randn(rows, inputs, dtype=dtype, requires_grad=True)
    narrow = torch.bfloat16 if autocast else dtype
    grad = torch.randn(rows, outputs, dtype=narrow) if trains else None

    def check() -> None:
        exact = _run(copy.deepcopy(stock).double(), input.double(), grad, False)
        for found, truth in zip(_run(swapped, input, grad, autocast), exact, strict=True):
            limit = max(2 * torch.finfo(narrow).eps, 1e-5) * truth.abs().max().item()
            torch.testing.assert_close(found.double(), truth, rtol=0, atol=limit)

    models = {OURS: swapped, "eager": stock}
    return Contest({k: partial(_run, m, input, grad, autocast) for k, m in models.items()}, check)


def _generation(dtype: torch.dtype) -> Contest:
    transformers = importlib.import_module("transformers")
    sizes = {"num_hidden_layers": 4, "hidden_size": 384, "num_attention_heads": 6}
    config = transformers.LlamaConfig(**sizes, intermediate_size=1024)
    stock = transformers.LlamaForCausalLM(config).to(dtype).eval()
    swapped = copy.deepcopy(stock)
    swap(swapped)
    prompt = torch.randint(3, config.vocab_size, (1, 1))

    def check() -> None:
        limit = max(8 * torch.finfo(dtype).eps, 1e-4)
        torch.testing.assert_close(swapped(prompt).logits, stock(prompt).logits, rtol=0, atol=limit)

    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    models = {OURS: swapped, "eager": stock}
    return Contest({k: partial(m.generate, prompt, **options) for k, m in models.items()}, check)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for precision in _PRECISIONS:
        for trains, shapes in ((True, _TRAINING), (False, _DECODING)):
            group = f"linear {precision}, {'training' if trains else 'decoding'}"
            for shape in shapes[:2] if quick else shapes:
                build = partial(_contest, precision, trains, *shape)
                yield Case(group, " x ".join(map(str, shape)), _TIE, build)
    for name in ("float32", "bfloat16"):
        yield Case("Llama, decoding", name, _TIE, partial(_generation, _PRECISIONS[name][0]))
