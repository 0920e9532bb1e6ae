"""Arguments that are not plain rows in memory: permuted, nested, or a tracer's proxies."""

from collections.abc import Callable, Iterable
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import has_torch_function

from fusezoo.ops._core.private import ragged_dim

Result = TypeVar("Result")


def needs_detour(*values: Any) -> bool:
    """Whether torch.fx is tracing one of these, or the first is nested."""
    if has_torch_function(values) and _proxies(values):
        return True
    return getattr(values[0], "is_nested", False)


def _proxies(values: Iterable[object]) -> list[Proxy]:
    return [value for value in values if isinstance(value, Proxy)]


def detour(op: Callable[..., Result], input: Any, *args: Any, **kwargs: Any) -> Result:
    """Records a public op as one node of the trace, or applies it to a nested input's rows."""
    output: Any
    if proxies := _proxies((input, *args, *kwargs.values())):
        output = proxies[0].tracer.create_proxy("call_function", op, (input, *args), kwargs)
    elif input.layout is torch.jagged:
        rows: Any = op(input.values(), *args, **kwargs)
        structure = (input.offsets(), input.lengths(), ragged_dim(input))
        output = torch.nested.nested_tensor_from_jagged(rows, *structure)
    else:
        parts: Any = [op(part, *args, **kwargs) for part in input.unbind()]
        output = torch.nested.as_nested_tensor(parts)
    return output  # type: ignore[no-any-return]


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions, outermost first. As in torch's ops, an expanded one keeps its place."""
    strides, order = tensor.stride(), list(range(tensor.dim()))
    # Dynamo can compare symbolic strides, but not sort by them.
    for outer, inner in combinations([dim for dim in order if strides[dim] != 0], 2):
        if strides[order[outer]] < strides[order[inner]]:
            order[outer], order[inner] = order[inner], order[outer]
    return order


def in_memory_order(function: Callable[[Tensor], Result], tensor: Tensor) -> Result:
    """Applies an elementwise function without a copy, and keeps the strides as torch's ops do."""
    order, dims = memory_order(tensor), list(range(tensor.dim()))
    if order == dims:
        return function(tensor)
    return function(tensor.permute(order)).movedim(dims, order)  # type: ignore
