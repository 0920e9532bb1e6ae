"""rotary on transposed heads, against the formula that transformers' Llama has."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import Case, Contest, compiled, op_contest
from fusezoo.layers import RotaryEmbedding
from fusezoo.ops import rotary

# Batch, heads, length and the width of a head.
SHAPES = ((8, 9, 256, 64), (16, 4, 128, 32), (1, 32, 2048, 64), (2, 16, 512, 128))
GPU_SHAPES = ((8, 32, 4096, 128), (32, 16, 2048, 64))


def _stock(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _contest(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Contest:
    batch, heads, length, width = shape
    x, grad = (
        torch.randn(batch, length, heads, width, dtype=dtype, device=device).transpose(1, 2)
        for _ in range(2)
    )
    cos, sin = RotaryEmbedding(width).cos_sin(torch.arange(length, device=device), dtype)
    doubled = {"cos": cos.repeat(1, 2), "sin": sin.repeat(1, 2)}
    peers = {"eager": partial(_stock, **doubled), "compile": partial(compiled(_stock), **doubled)}
    ours = partial(rotary, cos=cos, sin=sin)
    return op_contest(ours, peers, [x.requires_grad_()], [grad], 4 * x.nbytes)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    for dtype in (torch.float32, torch.bfloat16):
        group = f"rotary {str(dtype).removeprefix('torch.')}"
        for shape in GPU_SHAPES if on_gpu else SHAPES[: 1 if quick else None]:
            build = partial(_contest, shape, dtype, device)
            yield Case(group, " x ".join(map(str, shape)), 1.0 if on_gpu else 1.2, build)
