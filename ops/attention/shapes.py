"""Checks the operands of an attention, and brings them to `(batch, heads, rows, width)`."""

import math
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.checks import FLOAT_DTYPES, check_float_tensor

OP = "attention"
_MASKS = (torch.bool, *FLOAT_DTYPES)


def check_operands(query: Any, key: Any, value: Any, mask: Any) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_float_tensor(OP, name, tensor)
        if tensor.dim() < 2:
            raise ValueError(
                f"{OP}: {name} must have shape (..., length, width), got {tuple(tensor.shape)}"
            )
    if mask is not None and getattr(mask, "dtype", None) not in _MASKS:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{OP}: attn_mask must be a boolean or float Tensor, got {found}")
    for name, tensor in (("key", key), ("value", value), ("attn_mask", mask)):
        if tensor is not None and tensor.device != query.device:
            raise ValueError(
                f"{OP}: {name} must be on the query's device {query.device}, got {tensor.device}"
            )


def check_dtypes(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype != query.dtype:
            raise TypeError(
                f"{OP}: {name} must have the query's dtype {query.dtype}, got {tensor.dtype}"
            )


def is_ordinary(query: Any, key: Any, value: Any, mask: Any, grouped: bool) -> bool:
    """The common call on a CPU, which needs no further check. It is told in few steps."""
    if not type(query) is type(key) is type(value) is Tensor or query.is_nested:
        return False
    dtype, sizes, key_sizes, value_sizes = query.dtype, query.shape, key.shape, value.shape
    if not len(sizes) == len(key_sizes) == len(value_sizes) == 4:
        return False
    (batch, heads, queries, width), (key_batch, key_heads, keys, key_width) = sizes, key_sizes
    return (
        dtype is key.dtype is value.dtype
        and dtype in FLOAT_DTYPES
        and query.is_cpu
        and key.is_cpu
        and value.is_cpu
        and batch == key_batch == value_sizes[0]
        and (key_heads, keys, key_width) == (value_sizes[1], value_sizes[2], width)
        and (heads == key_heads or (grouped and 0 < key_heads < heads and heads % key_heads == 0))
        and (mask is None or _is_ordinary_mask(mask, (batch, heads, queries, keys)))
    )


def _is_ordinary_mask(mask: Any, shape: tuple[int, ...]) -> bool:
    return type(mask) is Tensor and mask.is_cpu and mask.dtype in _MASKS and _expands(mask, shape)


def _expands(mask: Tensor, shape: tuple[int, ...]) -> bool:
    if mask.dim() > len(shape):
        return False
    for size, wanted in zip(mask.shape, shape[len(shape) - mask.dim() :], strict=True):
        if size != wanted and size != 1:
            return False
    return True


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    shapes = [query.shape[:-2]]
    for name, tensor in (("key", key), ("value", value)):
        if grouped and _heads(tensor) != _heads(query):
            if not _heads(tensor) or _heads(query) % _heads(tensor):
                raise ValueError(
                    f"{OP}: the heads of {name} must divide the query's {_heads(query)}, got "
                    f"{_heads(tensor)}"
                )
            shapes.append(torch.Size((*tensor.shape[:-3], 1)))
        else:
            shapes.append(tensor.shape[:-2])
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        found = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        hint = "" if grouped else "; for fewer heads of keys than of queries, pass enable_gqa=True"
        raise ValueError(
            f"{OP}: the leading dimensions of query, key and value must broadcast, got "
            f"{found}{hint}"
        ) from None


def fit(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, grouped: bool
) -> tuple[tuple[int, ...], tuple[Tensor, Tensor, Tensor, Any]]:
    """The output's leading dimensions, and the operands with four dimensions each."""
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"{OP}: key must have the query's width {query.shape[-1]}, got {key.shape[-1]}"
        )
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"{OP}: value must have the key's length {key.shape[-2]}, got {value.shape[-2]}"
        )
    leading = _leading_shape(query, key, value, grouped)
    scores = (*leading, query.shape[-2], key.shape[-2])
    if mask is not None and not _expands(mask, scores):
        raise ValueError(f"{OP}: attn_mask must broadcast to {scores}, got {tuple(mask.shape)}")

    batch, heads = leading[:-1], leading[-1] if leading else 1

    def flat(tensor: Tensor, heads: int) -> Tensor:
        if len(batch) == 1 and tensor.shape[:-2] == (*batch, heads):
            return tensor
        matrix = tensor.shape[-2:]
        return tensor.expand(*batch, heads, *matrix).reshape(math.prod(batch), heads, *matrix)

    key_heads = _heads(key) if _heads(key) == _heads(value) and heads else heads
    key, value = (
        tensor
        if _heads(tensor) in (1, key_heads)
        else tensor.repeat_interleave(heads // _heads(tensor), -3)
        for tensor in (key, value)
    )
    if mask is not None and mask.dim() > 3:
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(1, *mask.shape[-3:]) if is_shared else flat(mask, mask.shape[-3])
    return leading, (flat(query, heads), flat(key, key_heads), flat(value, key_heads), mask)
