"""An embedding whose gradient costs little more than the rows that were looked up.

torch fills a table with zeros, a page fault for each 4 KiB, and where the output layer shares the
weight it then adds two whole tables. Here the rows are added to the output layer's gradient.
"""

import torch
from torch import Tensor
from torch.nn import functional

from fusezoo.ops._core.op import Op
from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops._core.private import is_batched
from fusezoo.ops.cross_entropy.sweep import _scratch
from fusezoo.ops.reference._precision import widened


def _look_up(weight: Tensor, tokens: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    return functional.embedding(tokens, weight), weight.detach()


def _forward(weight: Tensor, tokens: Tensor, padding: int | None) -> tuple[object, ...]:
    # Not a saved tensor: a backward pass through the output layer alone must not free it.
    return _look_up(weight, tokens, padding), (), (tokens.clone(), padding, len(weight))


def _backward(
    grad: Tensor, grad_tied: Tensor | None, tokens: Tensor, padding: int | None, size: int
) -> tuple[Tensor]:
    distinct, places = tokens.unique(return_inverse=True)
    wide = widened(grad)
    sums = wide.new_zeros(len(distinct), grad.shape[1]).index_add_(0, places, wide)
    if padding is not None:
        sums[distinct == padding] = 0
    table = _scratch(grad, size, grad.shape[1]).zero_() if grad_tied is None else grad_tied
    table[distinct] = sums.add_(table[distinct]).to(table.dtype)
    return (table,)


def _graph_backward(
    grad: Tensor | None, grad_tied: Tensor | None, tokens: Tensor, padding: int | None, size: int
) -> tuple[Tensor | None]:
    if grad is None:
        return (grad_tied,)
    skipped = -1 if padding is None else padding
    table = torch.ops.aten.embedding_dense_backward(grad, tokens, size, skipped, False)
    return (table if grad_tied is None else table + grad_tied,)


def _accepts(*tensors: Tensor | None) -> bool:
    return use_kernel(*tensors) and not any(t is not None and is_batched(t) for t in tensors)


_EMBEDDING: Op[tuple[Tensor, Tensor]] = Op(
    "Embedding",
    lambda weight, tokens, padding: (functional.embedding(tokens, weight, padding), weight),
    kernel=_look_up,
    forward=_forward,
    backward=_backward,
    graph_backward=_graph_backward,
    accepts=_accepts,
    zero_fills_grads=False,
)


def embedding(tokens: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """`F.embedding` on the CPU, and `weight` again for a tied output layer.

    Give the second to products alone: the gradient that it gets is overwritten.
    """
    rows, tied = _EMBEDDING.run((weight,), (tokens.reshape(-1), padding))
    return rows.view(*tokens.shape, weight.shape[1]), tied
