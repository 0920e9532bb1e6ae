"""Scaled dot-product attention, in tiles on a CPU and by torch's own kernels elsewhere."""

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import has_torch_function

from fusezoo.ops._core.checks import check_number
from fusezoo.ops._core.layouts import detour
from fusezoo.ops._core.paths import device_type
from fusezoo.ops.attention import paths, shapes
from fusezoo.ops.attention.shapes import OP
from fusezoo.ops.reference._precision import under_autocast

__all__ = ["attention"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`dropout(softmax(query @ key.mT * scale + attn_mask)) @ value`, in linear memory.

    It takes the arguments of `F.scaled_dot_product_attention`, and follows autocast as that does.
    On a CPU its dropout masks are those of `ops.dropout`; elsewhere torch's kernels run.

    Args:
        query: `(..., heads, L, D)`. The leading dimensions of the three operands broadcast.
        key: `(..., heads, S, D)`, of the query's dtype.
        value: `(..., heads, S, V)`, of the query's dtype. The output is `(..., heads, L, V)`.
        attn_mask: Broadcasts to `(..., heads, L, S)`. Booleans are True where a key is seen, and
            floats are added. A query that sees no key gives zeros.
        dropout_p: The chance that a weight is dropped. It applies in any mode: pass 0 to evaluate.
        is_causal: Query `i` sees keys 0 to `i` only, whatever the lengths. It may go with a mask.
        scale: By default `D ** -0.5`.
        enable_gqa: Consecutive heads of queries share a head of keys and values.
    """
    tensors = query, key, value, attn_mask
    if has_torch_function(tensors) and any(isinstance(tensor, Proxy) for tensor in tensors):
        return detour(attention, *tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    p = check_number(OP, "dropout_p", dropout_p, 0.0, 1.0)
    if scale is not None:
        scale = check_number(OP, "scale", scale)
    if not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool)):
        raise TypeError(
            f"{OP}: is_causal and enable_gqa must be True or False, got {is_causal!r} and "
            f"{enable_gqa!r}"
        )
    is_ordinary = shapes.is_ordinary(query, key, value, attn_mask, enable_gqa)
    if is_ordinary and not torch.is_autocast_enabled("cpu"):
        return paths.run(query, key, value, attn_mask, p, is_causal, scale)
    if getattr(query, "is_nested", False) or isinstance(attn_mask, _lazy_masks()):
        return scaled_dot_product_attention(
            query, key, value, attn_mask, p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    shapes.check_operands(query, key, value, attn_mask)
    if under_autocast(query):
        dtype = torch.get_autocast_dtype(device_type(query))
        query, key, value = (
            tensor if tensor.dtype == torch.float64 else tensor.to(dtype)
            for tensor in (query, key, value)
        )
    shapes.check_dtypes(query, key, value)
    leading, operands = shapes.fit(query, key, value, attn_mask, enable_gqa)
    output = paths.run(*operands, p, is_causal, scale)
    if len(leading) == 2:
        return output
    return output.reshape(*leading, *output.shape[2:]).contiguous()


def _lazy_masks() -> tuple[type, ...]:
    """Those of `torch.nn.attention.bias` hold no elements, and only torch's function reads them."""
    bias = getattr(torch.nn.attention, "bias", None)
    return (bias.CausalBias,) if bias else ()
