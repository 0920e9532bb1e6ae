"""One optimizer step against torch.optim.SGD's, without and with clipping."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import OURS, Case, Contest, require_kernels
from fusezoo.optim import MergedMomentum

Shapes = Sequence[tuple[int, ...]]

LR, MOMENTUM, MAX_NORM = 0.01, 0.9, 1.0


def gpt_shapes(layers: int, width: int, vocabulary: int = 65) -> Shapes:
    norm = [(width,), (width,)]
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*norm, *norm, *linears, *(shape[:1] for shape in linears)]
    return [(vocabulary, width), *block * layers, *norm, (vocabulary, width)]


MODELS: dict[str, Shapes] = {
    "1,000 small tensors": [(64,), (100,), (256,), (333,), (16, 48)] * 200,
    "0.8M GPT": gpt_shapes(4, 128),
    "25M GPT": gpt_shapes(8, 512),
}


def copies(params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    fresh = [param.clone().requires_grad_() for param in params]
    for copy, grad in zip(fresh, grads, strict=True):
        copy.grad = grad.clone()
    return fresh


def stock_step(optimizer: torch.optim.Optimizer, clip: bool) -> Callable[[], None]:
    params = optimizer.param_groups[0]["params"]

    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
        optimizer.step()

    return step


def contest(shapes: Shapes, dtype: torch.dtype, clip: bool, device: torch.device) -> Contest:
    weights, grads = (
        [torch.randn(shape, dtype=dtype, device=device) for shape in shapes] for _ in range(2)
    )
    ours = partial(MergedMomentum, lr=LR, max_grad_norm=MAX_NORM if clip else None)
    stock = partial(torch.optim.SGD, lr=LR, momentum=MOMENTUM)
    params = copies(weights, grads)
    optimizer = ours(params, master_weights=False)  # SGD keeps no masters either

    runs: dict[str, Callable[[], object]] = {
        OURS: optimizer.step,
        "foreach": stock_step(stock(copies(weights, grads), foreach=True), clip),
    }
    # On a CPU, torch's fused SGD leaves 16-bit tensors as they are.
    if dtype.itemsize > 2 or device.type == "cuda":
        runs["fused"] = stock_step(stock(copies(weights, grads), fused=True), clip)
    context = {"with masters": ours(copies(weights, grads)).step} if dtype.itemsize == 2 else {}

    def check() -> None:
        with require_kernels():
            optimizer.step()
        exact = copies([t.double() for t in weights], [t.double() for t in grads])
        stock_step(stock(exact), clip)()
        for param, truth in zip(params, exact, strict=True):
            torch.testing.assert_close(param, truth.to(dtype))
            velocity = optimizer.state[param]["momentum_buffer"]
            torch.testing.assert_close(velocity.double(), truth.grad, rtol=1e-6, atol=0)

    # The parameter and the float32 velocity go in and out, and the gradient in, twice to clip.
    bytes_each = (3 + clip) * dtype.itemsize + 8
    return Contest(runs, check, bytes_each * sum(map(torch.numel, weights)), context)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for dtype in (torch.float32,) if quick else (torch.float32, torch.bfloat16):
        for clip, target in ((False, 1.5), (True, 2.0)):
            group = f"MergedMomentum {str(dtype).removeprefix('torch.')}{', clipping' * clip}"
            for label, shapes in MODELS.items():
                yield Case(group, label, target, partial(contest, shapes, dtype, clip, device))
