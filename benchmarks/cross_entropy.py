"""The cross-entropies at real vocabularies, against eager, compiled and chunked torch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.case import GPU_DTYPES, Case, Contest, compiled, op_contest
from fusezoo.ops import cross_entropy, linear_cross_entropy

# Tokens, classes and features. On a CPU, each is about half a second of eager torch.
_SHAPES = ((1024, 32000, 256), (512, 50257, 384), (256, 151936, 256))
_GPU_SHAPES = ((8192, 128256, 2048), (16384, 50257, 768))


def _contest(
    ours: Callable[..., Tensor],
    peers: dict[str, Callable[..., Tensor]],
    inputs: list[Tensor],
    target: Tensor,
    bytes_moved: int = 0,
) -> Contest:
    peers = {name: partial(peer, target=target) for name, peer in peers.items()}
    peers["compile"] = compiled(peers["eager"])
    leaves = [tensor.requires_grad_() for tensor in inputs]
    grad = torch.ones((), device=target.device)
    return op_contest(partial(ours, target=target), peers, leaves, [grad], bytes_moved)


def _stock(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), target)


def _of_logits(tokens: int, classes: int, _features: int, **where: Any) -> Contest:
    logits = torch.randn(tokens, classes, **where)
    target = torch.randint(classes, (tokens,), device=logits.device)
    return _contest(cross_entropy, {"eager": _stock}, [logits], target, 3 * logits.nbytes)


def _of_layer(tokens: int, classes: int, features: int, **where: Any) -> Contest:
    input, weight = (torch.randn(rows, features, **where) for rows in (tokens, classes))
    target = torch.randint(classes, (tokens,), device=input.device)
    peers: dict[str, Any] = {"eager": lambda x, w, target: _stock(functional.linear(x, w), target)}
    if options := getattr(torch.nn, "LinearCrossEntropyOptions", None):
        peers["chunked"] = partial(functional.linear_cross_entropy, options=options())
    return _contest(linear_cross_entropy, peers, [input, weight * features**-0.5], target)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    shapes = _GPU_SHAPES if on_gpu else ((64, 32000, 64),) if quick else _SHAPES
    for name, contest, target in (
        ("cross_entropy", _of_logits, 1.3),
        ("linear_cross_entropy", _of_layer, 1.2),
    ):
        for dtype in GPU_DTYPES if on_gpu else (torch.float32,):
            for shape in shapes:
                yield Case(
                    f"{name} {str(dtype).removeprefix('torch.')}",
                    " x ".join(map(str, shape if contest is _of_layer else shape[:2])),
                    1.0 if on_gpu else target,
                    partial(contest, *shape, dtype=dtype, device=device),
                )
