"""A linear layer's losses and gradients, from the logits of a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.schemas import define
from fusezoo.ops._matmul import even_slices, multiply_into
from fusezoo.ops.cross_entropy.rows import both_kernel, forward_kernel
from fusezoo.ops.reference._precision import compute_dtype

# Each chunk of rows reads the weight twice and rewrites its gradient, so chunks must not be short.
_CPU_ROWS, _GPU_ROWS, _FEWEST_LOGITS = 192, 1024, 2**21
# The elements of the weight in one product, which may convert or copy them.
_CPU_TILE, _GPU_TILE = 2**20, 2**26
# The logits' gradient is carried times this. Then no product with it is denormal, and so slow.
_BOOST = 2.0**24
_FLOAT16_TOP = 2.0**14

_scratch = define(
    "cross_entropy_scratch(Tensor like, int rows, int columns) -> Tensor",
    lambda like, rows, columns: like.new_empty(rows, columns),
)

# The losses, and then the gradients of input, weight and bias over `scale`, and that scale.
Swept = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _skips_ignored_rows(input: Tensor) -> bool:
    """Elsewhere, to count them would make the host wait."""
    return input.is_cpu


def _chunks(
    input: Tensor, target: Tensor, ignore_index: int, classes: int
) -> Iterator[tuple[Tensor | slice, Tensor]]:
    """Which rows, and their inputs. The first chunk is the longest."""
    features = input.shape[1]
    # A wider layer has room for more: the logits stay smaller than the weight's gradient.
    on_cpu = min(max(_CPU_ROWS, 3 * features // 4), 2 * _CPU_ROWS)
    most = on_cpu if input.is_cpu else max(_GPU_ROWS, features)
    most = max(most, _FEWEST_LOGITS // max(classes, features, 1))
    counts = target != ignore_index
    if _skips_ignored_rows(input):
        kept = counts.nonzero()[:, 0]
        for part in even_slices(len(kept), most):
            yield kept[part], input.index_select(0, kept[part])
    else:
        for part in even_slices(len(input), most):
            # A NaN in an ignored row must not reach the weight's gradient.
            yield part, torch.where(counts[part, None], input[part], 0)


def _gain(upstream: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What brings the largest possible gradient of a logit to the top of float16's range."""
    largest = torch.where(target != ignore_index, upstream, 0).abs().amax()
    largest = largest if weight is None else largest * weight.abs().amax()
    return _FLOAT16_TOP / torch.where(largest > 0, largest, 1).clamp(min=1e-30)


def _sweep(
    upstream: Tensor,
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    cap: float,
    operand: torch.dtype,
    wanted: Sequence[bool],
) -> Swept:
    """`upstream` is the gradient of each row's loss. Gradients that are not wanted are empty."""
    (rows, features), classes = input.shape, len(linear_weight)
    wants_input, wants_weight, wants_bias = wanted
    losses = upstream.new_zeros(rows)
    grad_input = upstream.new_zeros((rows, features) if wants_input else 0)
    grad_weight = _scratch(upstream, classes, features) if wants_weight else upstream.new_empty(0)
    grad_bias = upstream.new_zeros(classes if wants_bias else 0)
    gain = upstream.new_full((), _BOOST)
    if operand == torch.float16 and rows and classes:
        gain = _gain(upstream, target, weight, ignore_index)
    upstream = upstream * gain

    tile_size = _CPU_TILE if input.is_cpu else _GPU_TILE
    tiles = even_slices(classes, max(tile_size // max(features, 1), 1))
    if operand.itemsize < linear_weight.itemsize:
        linear_weight = linear_weight.to(operand)
    space = narrow_space = None
    for which, chunk in _chunks(input, target, ignore_index, classes):
        chunk, is_first = chunk.to(operand), space is None
        if space is None:
            space = _scratch(upstream, len(chunk), classes)
            if any(wanted) and operand != space.dtype:
                narrow_space = _scratch(chunk, len(chunk), classes)
        logits = space[: len(chunk)]
        if bias is not None:
            logits.copy_(bias)
        for tile in tiles:
            multiply_into(logits[:, tile], chunk, linear_weight[tile].T, bias is not None)
        problem = logits, target[which], weight, ignore_index, smoothing, cap
        if not any(wanted):
            losses[which] = forward_kernel(*problem)[0]
            continue
        narrow = None if narrow_space is None else narrow_space[: len(chunk)]
        losses[which] = both_kernel(upstream[which], _BOOST, narrow, *problem)
        grad_logits = logits if narrow is None else narrow
        grad_chunk = upstream.new_zeros(chunk.shape if wants_input else 0)
        for tile in tiles:
            part = grad_logits[:, tile]
            if wants_input:
                multiply_into(grad_chunk, part, linear_weight[tile], True)
            if wants_weight:
                multiply_into(grad_weight[tile], part.T, chunk, not is_first)
        if wants_input:
            grad_input[which] = grad_chunk
        if wants_bias:
            grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
    if space is None:
        grad_weight.zero_()
    return losses, grad_input, grad_weight, grad_bias, 1 / gain


def _shapes(upstream: Tensor, input: Tensor, linear_weight: Tensor, *rest: Any) -> Any:
    shapes = zip((input.shape, linear_weight.shape, linear_weight.shape[:1]), rest[-1], strict=True)
    grads = [upstream.new_empty(shape if wants else (0,)) for shape, wants in shapes]
    return upstream.new_empty(input.shape[0]), *grads, upstream.new_empty(())


# How many chunks there are depends on the targets, so a compiler sees one op.
_as_one_op = define(
    "linear_cross_entropy_sweep(Tensor upstream, Tensor input, Tensor linear_weight, Tensor? bias, "
    "Tensor target, Tensor? weight, int ignore_index, float smoothing, float cap, "
    "ScalarType operand, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _shapes,
    _sweep,
)


def sweep(upstream: Tensor | None, input: Tensor, *rest: Any) -> Swept:
    """As `_sweep`. With no `upstream`, every row's is 1."""
    if upstream is None:
        upstream = input.new_ones(input.shape[0], dtype=compute_dtype(input.dtype))
    run = _as_one_op if torch.compiler.is_compiling() else _sweep
    return run(upstream, input, *rest)
