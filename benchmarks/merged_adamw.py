"""One optimizer step against torch.optim.AdamW(fused=True)'s, without and with clipping."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.case import OURS, Case, Contest, require_kernels
from benchmarks.merged_momentum import MAX_NORM, MODELS, Shapes, copies, stock_step
from fusezoo.optim import MergedAdamW

LR = 0.1  # large enough for one step to show in bfloat16


def contest(shapes: Shapes, dtype: torch.dtype, clip: bool, device: torch.device) -> Contest:
    weights, grads = (
        [torch.randn(shape, dtype=dtype, device=device) for shape in shapes] for _ in range(2)
    )
    ours = partial(MergedAdamW, lr=LR, max_grad_norm=MAX_NORM if clip else None)
    params, is_narrow = copies(weights, grads), dtype.itemsize == 2
    # In bfloat16 this holds as much state as AdamW does.
    optimizer = ours(params, master_weights=False, stochastic_rounding=is_narrow)
    runs: dict[str, Callable[[], object]] = {
        OURS: optimizer.step,
        "fused": stock_step(torch.optim.AdamW(copies(weights, grads), LR, fused=True), clip),
    }
    context = {"with masters": ours(copies(weights, grads)).step} if is_narrow else {}

    def check() -> None:
        with require_kernels():
            optimizer.step()
        exact = copies([t.double() for t in weights], [t.double() for t in grads])
        oracle = torch.optim.AdamW(exact, LR)
        stock_step(oracle, clip)()
        close = partial(torch.testing.assert_close, rtol=max(torch.finfo(dtype).eps, 1e-6))
        for param, truth in zip(params, exact, strict=True):
            close(param.double(), truth, atol=1e-6)
            for key in ("exp_avg", "exp_avg_sq"):
                close(optimizer.state[param][key].double(), oracle.state[truth][key], atol=0)

    # The parameter and two moments go in and out, and the gradient in, twice to clip.
    return Contest(runs, check, (7 + clip) * sum(weight.nbytes for weight in weights), context)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for dtype in (torch.float32,) if quick else (torch.float32, torch.bfloat16):
        for clip, target in ((False, 1.3), (True, 1.8)):
            group = f"MergedAdamW {str(dtype).removeprefix('torch.')}{', clipping' * clip}"
            for label, shapes in MODELS.items():
                yield Case(group, label, target, partial(contest, shapes, dtype, clip, device))
