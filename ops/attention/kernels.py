"""The kernels, on `(batch, heads, rows, width)` tensors, and what backward saves."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.layouts import memory_order
from fusezoo.ops._core.schemas import define
from fusezoo.ops.dropout import draw_seed
from fusezoo.ops.reference._precision import compute_dtype

_TENSORS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed"
_SETTINGS = "float p, bool causal, float? scale"
# Up to this many keys, backward finds a row's sums as fast from the inputs alone.
_FEW_KEYS = 256


def _empty_in_order(like: Tensor, width: int) -> Tensor:
    """As `empty_in_order` of csrc/attention/op.cpp."""
    leading = like.new_empty_strided(like.shape[:3], like.stride()[:3])
    shape, order = (*leading.shape, width), (*memory_order(leading), 3)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _for_each_query(query: Tensor, count: int, wanted: bool) -> Tensor | None:
    shape = (*query.shape[:3], count)
    return query.new_empty(shape, dtype=compute_dtype(query.dtype)) if wanted else None


def _fake_outputs(query: Tensor, _key: Tensor, value: Tensor, *rest: Any) -> Any:
    return _empty_in_order(query, value.shape[3]), _for_each_query(query, 2, rest[-1])


def _fake_gradients(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    grads = (_empty_in_order(tensor, tensor.shape[3]) for tensor in (query, key, value))
    return *grads, _for_each_query(query, key.shape[2], rest[-1])


_forward = define(
    f"attention_forward({_TENSORS}, {_SETTINGS}, bool keeps_statistics) -> (Tensor, Tensor)",
    _fake_outputs,
)
_backward = define(
    f"attention_backward(Tensor grad_output, {_TENSORS}, Tensor? output, Tensor? statistics, "
    f"{_SETTINGS}, bool wants_scores) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake_gradients,
)


def infer(query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, *rest: Any) -> Any:
    return _forward(query, key, value, mask, draw_seed(query) if p else None, p, *rest, False)[0]


def forward(query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, *rest: Any) -> Any:
    inputs = query, key, value, mask, draw_seed(query) if p else None
    # An output in 16 bits is too coarse for gradients that are rounded once.
    keeps = False
    if query.dtype.itemsize > 2 and key.shape[2] > _FEW_KEYS and query.shape[2] > 1:
        keeps = True  # a plain bool, also where the length is symbolic
    output, statistics = _forward(*inputs, p, *rest, keeps)
    saved = *inputs, output if keeps else None, statistics
    return output, saved, (p, *rest, mask is not None and mask.requires_grad)


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any
) -> tuple[Tensor | None, ...]:
    """The last of `rest` is whether the mask wants a gradient."""
    grad_query, grad_key, grad_value, grad_scores = _backward(grad, query, key, value, mask, *rest)
    grad_mask = grad_scores.sum_to_size(mask.shape).to(mask.dtype) if rest[-1] else None
    return grad_query, grad_key, grad_value, grad_mask
