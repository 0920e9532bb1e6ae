"""The kernels, on `(batch, heads, rows, width)` tensors. Backward needs only the inputs."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core.layouts import memory_order
from fusezoo.ops._core.schemas import define
from fusezoo.ops.reference._precision import compute_dtype

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float p, bool causal, "
    "float? scale"
)


def _empty_in_order(like: Tensor, width: int) -> Tensor:
    """As `empty_in_order` of csrc/attention/op.cpp."""
    leading = like.new_empty_strided(like.shape[:3], like.stride()[:3])
    shape, order = (*leading.shape, width), (*memory_order(leading), 3)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _fake_gradients(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    shape, wants_scores = (*query.shape[:3], key.shape[2]), rest[-1]
    scores = query.new_empty(shape, dtype=compute_dtype(query.dtype)) if wants_scores else None
    return *(_empty_in_order(tensor, tensor.shape[3]) for tensor in (query, key, value)), scores


forward = define(
    f"attention_forward({_ARGUMENTS}) -> Tensor",
    lambda query, _key, value, *_: _empty_in_order(query, value.shape[3]),
)
_backward = define(
    f"attention_backward(Tensor grad_output, {_ARGUMENTS}, bool wants_scores) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _fake_gradients,
)


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any
) -> tuple[Tensor | None, ...]:
    """`rest` is the seed, the settings, and whether the mask wants a gradient."""
    grad_query, grad_key, grad_value, grad_scores = _backward(grad, query, key, value, mask, *rest)
    grad_mask = grad_scores.sum_to_size(mask.shape).to(mask.dtype) if rest[-1] else None
    return grad_query, grad_key, grad_value, grad_mask
