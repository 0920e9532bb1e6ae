"""The loss of each row of a matrix of logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusezoo.ops._core.op import Op, reference_gradients
from fusezoo.ops._core.paths import needs_grad
from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops.cross_entropy.targets import Options
from fusezoo.ops.reference import cross_entropy as reference
from fusezoo.ops.reference._precision import compute_dtype, widened

_PROBLEM = "Tensor target, Tensor? weight, int ignore_index, float smoothing, float cap"


def _for_each_row(logits: Tensor, *shape: int) -> Tensor:
    return logits.new_empty((logits.shape[0], *shape), dtype=compute_dtype(logits.dtype))


forward_kernel = define(
    f"cross_entropy_forward(Tensor logits, {_PROBLEM}) -> (Tensor, Tensor)",
    lambda logits, *_: (_for_each_row(logits), _for_each_row(logits, 3)),
)
_backward_kernel = define(
    f"cross_entropy_backward(Tensor grad, Tensor statistics, Tensor logits, {_PROBLEM}) -> Tensor",
    lambda _grad, _statistics, logits, *_: dense_like(logits),
)
both_kernel = define(
    "cross_entropy_both(Tensor grad, float boost, Tensor(a!)? narrow, Tensor(b!) logits, "
    f"{_PROBLEM}) -> Tensor",
    lambda _grad, _boost, _narrow, logits, *_: _for_each_row(logits),
)


def stand_in(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    cap: float,
) -> Tensor:
    logits = widened(logits)
    return functional.cross_entropy(
        cap * torch.tanh(logits / cap) if cap else logits,
        target,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=smoothing,
    )


def _forward(logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Any:
    losses, statistics = forward_kernel(logits, target, weight, *options)
    return losses, (statistics, logits, target, weight), options


def _graph_backward(grad: Tensor, _statistics: Tensor, *problem: Any) -> list[Any]:
    return reference_gradients(reference.row_losses, problem[:3], problem[3:], grad)


_CROSS_ENTROPY: Op[Tensor] = Op(
    "CrossEntropy",
    reference.row_losses,
    kernel=lambda *problem: forward_kernel(*problem)[0],
    forward=_forward,
    backward=lambda *arguments: (_backward_kernel(*arguments), None, None),
    graph_backward=_graph_backward,
    stand_in=stand_in,
)


def losses(logits: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    if needs_grad(weight):
        return reference.row_losses(logits, target, weight, *options)
    return _CROSS_ENTROPY.run((logits, target, weight), options)
