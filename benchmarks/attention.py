"""attention against torch's, on heads that lie side by side in one projection, as a model's do."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.case import OURS, Case, Contest, forward_backward, op_contest, require_kernels
from fusezoo.ops import attention
from fusezoo.ops.attention.paths import torch_is_faster

LENGTHS = (64, 128, 256, 512, 1024, 2048)
HEAD_SIZES = (32, 64, 128)
CACHES = (128, 512, 2048)
TOKENS, WIDTH = 1024, 256
# The name of a group, its arguments and its target.
KINDS: tuple[tuple[str, dict[str, Any], float], ...] = (
    ("causal", {"is_causal": True}, 1.4),
    ("no mask", {}, 1.1),
    ("dropout 0.1", {"dropout_p": 0.1}, 3.0),
    ("causal dropout 0.1", {"dropout_p": 0.1, "is_causal": True}, 3.0),
)


def contest(
    shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device, **options: Any
) -> Contest:
    """`shape` is (batch, length, heads, head size)."""
    *inputs, grad = (
        torch.randn(shape, dtype=dtype, device=device).transpose(1, 2) for _ in range(4)
    )
    inputs = [tensor.requires_grad_() for tensor in inputs]
    ours, stock = (partial(f, **options) for f in (attention, scaled_dot_product_attention))
    found = op_contest(ours, {"eager": stock}, inputs, [grad])

    def check_torchs() -> None:
        """No kernel of ours runs here, and torch's gradients need not repeat to the bit."""
        results = [forward_backward(function, inputs, [grad]) for function in (ours, stock)]
        for value, truth in zip(*results, strict=True):
            torch.testing.assert_close(value, truth, rtol=0, atol=2e-2 * truth.abs().max().item())

    query, key, value = inputs
    is_torchs = device.type != "cpu" or (
        not options.get("dropout_p") and torch_is_faster(query, key, value, "is_causal" in options)
    )
    return Contest(found.runs, check_torchs) if is_torchs else found


def decoding(cached: int, dtype: torch.dtype) -> Contest:
    """One token with 16 heads of 64, over a cache of 4 heads."""
    query = torch.randn(1, 16, 1, 64, dtype=dtype)
    inputs = query, *torch.randn(2, 1, 4, cached, 64, dtype=dtype)
    functions: dict[str, Any] = {OURS: attention, "eager": scaled_dot_product_attention}
    runs = {name: partial(f, *inputs, enable_gqa=True) for name, f in functions.items()}

    def check() -> None:
        with require_kernels():
            found = runs[OURS]()
        wide = [tensor.double() for tensor in inputs]
        expected = scaled_dot_product_attention(wide[0], wide[1], wide[2], enable_gqa=True)
        torch.testing.assert_close(found, expected.to(dtype))

    return Contest(runs, check)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    if device.type == "cuda":  # where the op is torch's, so this shows the cost of our checks
        build = partial(contest, (8, 2048, 16, 128), torch.bfloat16, device, is_causal=True)
        yield Case("attention causal", "2048 x 128", 1.0, build, floor=0.95)
        return
    shapes = [(256, 64)] if quick else list(product(LENGTHS, HEAD_SIZES))
    for (name, options, target), (length, size) in product(KINDS, shapes):
        shape = (max(TOKENS // length, 1), length, WIDTH // size, size)
        build = partial(contest, shape, torch.float32, device, **options)
        yield Case(f"attention {name}", f"{length} x {size}", target, build)
    for length in (256,) if quick else (64, 256, 1024):
        shape = (TOKENS // length, length, WIDTH // 64, 64)
        build = partial(contest, shape, torch.bfloat16, device, is_causal=True)
        yield Case("attention causal bfloat16", f"{length} x 64", 1.0, build)
    for dtype, cached in product((torch.float32, torch.bfloat16), () if quick else CACHES):
        group = f"attention one token {str(dtype).removeprefix('torch.')}"
        yield Case(group, f"{cached} x 64", 1.0, partial(decoding, cached, dtype))
