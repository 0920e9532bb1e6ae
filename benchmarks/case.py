"""What a benchmark is made of. Each op's module gives `cases(device, quick) -> Iterator[Case]`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core import native

OURS = "fusezoo"
ROWS = 2048
WIDTHS = (128, 333, 768, 1024, 2047, 4096)
QUICK_WIDTHS = (768,)
# The first few are the ones to have if time runs out. All but the last overflow any GPU's cache.
GPU_SHAPES = ((16384, 4096), (65536, 768), (8192, 8192), (65536, 1023), (4096, 16384), (4096, 1024))
GPU_DTYPES = (torch.bfloat16, torch.float32)

# Of the largest value, in any output or gradient.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@dataclass(frozen=True)
class Contest:
    runs: Mapping[str, Callable[[], object]]  # OURS and the peers
    check: Callable[[], None]  # raises if our answer is wrong
    bytes_moved: int = 0  # the least that any implementation reads and writes; 0 for no limit
    context: Mapping[str, Callable[[], object]] = field(default_factory=dict)  # timed, not peers


@dataclass(frozen=True)
class Case:
    group: str  # cases of a group share a target, met by their geometric mean
    label: str
    target: float
    build: Callable[[], Contest]
    floor: float = 1.0  # what each case must reach, unless the target itself is lower


@contextmanager
def require_kernels() -> Iterator[None]:
    before = native.kernel_calls()
    yield
    if not native.kernel_calls() - before:
        raise AssertionError("no kernel ran: `fusezoo-doctor` says why")


def forward_backward(
    function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Returns the outputs and then the gradients."""
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return *outputs, *torch.autograd.grad(outputs, inputs, grads)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile at its best: specialised to one shape, with no earlier graphs to guard."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def op_contest(
    ours: Callable[..., Any],
    peers: Mapping[str, Callable[..., Any]],
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    bytes_moved: int = 0,
) -> Contest:
    """Forward and backward of a function, checked against our reference in float64."""

    def check() -> None:
        torch.manual_seed(0)
        with require_kernels():
            found = forward_backward(ours, inputs, grads)
        torch.manual_seed(0)
        with native.forced_backend("reference"):
            wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
            expected = forward_backward(ours, wide, [grad.double() for grad in grads])
        for value, truth in zip(found, expected, strict=True):
            limit = _TOLERANCES[inputs[0].dtype] * truth.abs().max().item()
            torch.testing.assert_close(value.double(), truth, rtol=0, atol=limit)

    contenders = {OURS: ours, **peers}
    runs = {name: partial(forward_backward, f, inputs, grads) for name, f in contenders.items()}
    return Contest(runs, check, bytes_moved)


@dataclass(frozen=True)
class RowOp:
    """An op on `matrices` of rows x width and then `vectors` of width, with `outputs` matrices."""

    name: str
    ours: Callable[..., Any]
    stock: Callable[..., Any]
    targets: Mapping[torch.dtype, float]
    matrices: int
    vectors: int
    passes: int  # how many matrices forward and backward together have to read or write
    outputs: int = 1

    def operands(
        self, rows: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Inputs, and gradients of the outputs."""
        random = partial(torch.randn, dtype=dtype, device=device)
        shapes = [(rows, width)] * self.matrices + [(width,)] * self.vectors
        inputs = [random(shape, requires_grad=True) for shape in shapes]
        return inputs, [random(rows, width) for _ in range(self.outputs)]

    def contest(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Contest:
        inputs, grads = self.operands(rows, width, dtype, device)
        peers = {"eager": self.stock, "compile": compiled(self.stock)}
        return op_contest(self.ours, peers, inputs, grads, self.passes * inputs[0].nbytes)

    def cases(self, device: torch.device, quick: bool) -> Iterator[Case]:
        shapes = [(ROWS, width) for width in (QUICK_WIDTHS if quick else WIDTHS)]
        targets = self.targets
        if device.type == "cuda":
            shapes, targets = list(GPU_SHAPES), dict.fromkeys(GPU_DTYPES, 1.0)
        for dtype, target in targets.items():
            group = f"{self.name} {str(dtype).removeprefix('torch.')}"
            for rows, width in shapes:
                build = partial(self.contest, rows, width, dtype, device)
                yield Case(group, f"{rows} x {width}", target, build)
