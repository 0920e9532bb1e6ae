"""Tensors that are not plain rows in memory."""

from collections.abc import Callable

import torch
from torch import Tensor


def map_rows(function: Callable[[Tensor], Tensor], nested: Tensor) -> Tensor:
    """Applies a shape-keeping function to a nested tensor, as nn.TransformerEncoder makes them."""
    if nested.layout is torch.jagged:
        jagged: torch.nested._internal.nested_tensor.NestedTensor = nested  # type: ignore[assignment]
        return torch.nested.nested_tensor_from_jagged(
            function(jagged.values()), jagged.offsets(), jagged.lengths(), jagged._ragged_idx
        )
    return torch.nested.as_nested_tensor([function(part) for part in nested.unbind()])


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def is_permuted(tensor: Tensor) -> bool:
    """Whether a tensor is dense in another order of dimensions: transposed, or channels last."""
    if torch.compiler.is_compiling() or tensor.is_contiguous():
        return False
    return tensor.permute(memory_order(tensor)).is_contiguous()


def in_memory_order(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Applies an elementwise function without a copy, and keeps the strides as torch's ops do."""
    order = memory_order(tensor)
    return function(tensor.permute(order)).movedim(list(range(len(order))), order)
