"""det and slogdet against torch.linalg's: thousands of small matrices, and one large one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import Case, Contest, compiled, forward_backward, op_contest
from fusezoo.ops.det import det, slogdet

COUNT = 4096
ORDERS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
QUICK_ORDERS = (4, 16)
LARGE_ORDERS = (256, 1024)

Op = Callable[[Tensor], Tensor]
OPS: dict[str, tuple[Op, Op]] = {
    "det": (det, torch.linalg.det),
    "slogdet": (lambda x: slogdet(x).logabsdet, lambda x: torch.linalg.slogdet(x).logabsdet),
}


def _operands(count: int, n: int, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """Dense matrices that pivot as random ones do, with a condition number that allows a check."""
    rotations = torch.linalg.qr(torch.randn(count, n, n)).Q
    matrices = (rotations * torch.empty(count, 1, n).uniform_(-0.5, 0.5).exp()).contiguous()
    return [matrices.to(device).requires_grad_()], [torch.randn(count, device=device)]


def _small(ours: Op, stock: Op, n: int, device: torch.device) -> Contest:
    return op_contest(
        ours, {"eager": stock, "compile": compiled(stock)}, *_operands(COUNT, n, device)
    )


def _large(ours: Op, stock: Op, n: int, device: torch.device) -> Contest:
    inputs, grads = _operands(1, n, device)

    def check() -> None:  # Unlike op_contest's, it expects no kernel.
        wide = [inputs[0].detach().double().requires_grad_()]
        expected = forward_backward(stock, wide, [grads[0].double()])
        for value, truth in zip(forward_backward(ours, inputs, grads), expected, strict=True):
            limit = 1e-3 * truth.abs().max().item()
            torch.testing.assert_close(value.double(), truth, rtol=0, atol=limit)

    return replace(op_contest(ours, {"eager": stock}, inputs, grads), check=check)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for name, ops in OPS.items():
        for n in QUICK_ORDERS if quick else ORDERS:
            yield Case(
                f"{name} float32", f"{COUNT} of {n} x {n}", 4, partial(_small, *ops, n, device)
            )
    for name, ops in OPS.items():
        for n in LARGE_ORDERS[-1:] if quick else LARGE_ORDERS:
            build = partial(_large, *ops, n, device)
            yield Case("one large determinant", f"{name} {n} x {n}", 1 / 1.2, build)
