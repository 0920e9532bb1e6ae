"""Products of two matrices, outside autograd.

Where an op is given `out=` for no other reason, that keeps autocast away from it.
"""

import torch
from torch import Tensor

from fusezoo.ops._core import private
from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops._matmul import choice

# The most elements in a widened piece, for a few threads. A thin product uses each element only a
# few times, so its pieces have to stay in the cache.
_PIECE, _THIN_PIECE, _THIN = 2**20, 2**18, 128


def is_ours_to_choose(*tensors: Tensor | None) -> bool:
    """Tracers, FLOP counters and selective checkpointing look for torch's own products."""
    return (
        not torch.compiler.is_compiling()
        and all(t is None or (t.is_cpu and t.layout == torch.strided) for t in tensors)
        and private.dispatch_modes() == 0
        and use_kernel(*tensors)
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, all of one dtype, on any device. Call it with grad mode off."""
    if is_ours_to_choose(left, right, bias):
        return chosen_product(left, right, bias)
    return _by_torch(left, right, bias)


def chosen_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `product`, once `is_ours_to_choose` has said yes."""
    if left.dtype == torch.float32:
        return (_by_onednn if _suits_onednn(left, right) else _by_torch)(left, right, bias)
    (rows, depth), columns = left.shape, right.shape[1]
    takes_dots = left.stride(1) == right.stride(0) == 1
    if choice.should_widen(left.dtype, rows, depth, columns, takes_dots):
        return _widened(left, right, bias)
    return _by_torch(left, right, bias)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> None:
    """Writes or adds `left @ right` to `out`, which is float32 or float64. Outside autograd.

    Operands are converted whole, so pass tiles. Only a large product on a CPU with bfloat16
    instructions is rounded to 16 bits on its way.
    """
    is_narrow = (
        out.dtype == torch.float32
        and left.dtype == right.dtype != out.dtype
        and choice.operand_dtype(left.dtype, left.device) in choice.NARROW
    )
    if is_narrow and left.is_cuda and not accumulate:
        torch.mm(left, right, out_dtype=out.dtype, out=out)
        return
    if is_narrow and left.is_cuda:
        result = torch.mm(left, right, out_dtype=out.dtype)
    elif is_narrow and out.numel() * left.shape[1] >= choice.MIN_WIDENED:
        result = torch.mm(left, right, out=left.new_empty(out.shape))
    else:
        left, right = left.to(out.dtype), right.to(out.dtype)
        if not (
            out.dtype == torch.float32
            and is_ours_to_choose(left, right)
            and _suits_onednn(left, right)
        ):
            out.addmm_(left, right, beta=int(accumulate))
            return
        result = _by_onednn(left, right)
    (out.add_ if accumulate else out.copy_)(result)


def _by_torch(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    (rows, depth), columns = left.shape, right.shape[1]
    return choice.should_use_onednn(rows, depth, columns, left.stride(1) > 1)


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    depth = left.shape[1]
    if choice.ONEDNN_DEPTH is None or depth <= choice.ONEDNN_DEPTH:
        return _in_one_call(left, right, bias)
    first, *rest = even_slices(depth, choice.ONEDNN_DEPTH)
    total = _in_one_call(left[:, first], right[first], bias)
    for inner in rest:
        total += _in_one_call(left[:, inner], right[inner], None)
    return total


def _in_one_call(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    # The op has a slow path for weights that are dense in no order.
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    weight = (right if is_dense else right.clone()).T
    assert private.onednn_linear is not None
    return private.onednn_linear(
        left, weight, None if bias is None else bias.contiguous(), "none", [], ""
    )


def _widened(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Sums each piece of the output in float32, and rounds it once."""
    (rows, depth), columns = left.shape, right.shape[1]
    height, step, width = _piece(rows, depth, columns)
    out = left.new_empty(rows, columns)
    for across in _slices(rows, height):
        for down in _slices(columns, width):
            total = None
            for inner in _slices(depth, step):
                total = _summed(total, left[across, inner].float(), right[inner, down].float())
            assert total is not None
            out[across, down] = total if bias is None else total.add_(bias[down].float())
    return out


def _summed(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if _suits_onednn(left, right):
        return _by_onednn(left, right) if total is None else total.add_(_by_onednn(left, right))
    if total is None:
        return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))
    return total.addmm_(left, right)


def even_slices(size: int, most: int) -> list[slice]:
    """As few as `most` allows, and of about one length."""
    count = -(-size // most)
    step = min(-(-size // (16 * count)) * 16, most) if size else 1
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _piece(rows: int, depth: int, columns: int) -> tuple[int, int, int]:
    """Halves the longest side until the pieces of both operands and of the output fit."""
    sides = [rows, depth, columns]
    limit = _THIN_PIECE if min(sides) < _THIN else _PIECE
    limit *= min(max(torch.get_num_threads() // 4, 1), 8)
    while sides[0] * sides[1] * sides[2] // min(sides) > limit:
        longest = sides.index(max(sides))
        sides[longest] = (sides[longest] + 31) // 32 * 16
    return sides[0], sides[1], sides[2]
