"""The one place that chooses between an op's kernel and its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core import native
from fusezoo.ops._core.private import bare_apply, is_exporting, is_transformed

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def device_type(tensor: Tensor) -> str:
    """`tensor.device.type`, which builds its string anew at each call."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES


def use_kernel(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel may take these tensors. `first` decides the device.

    A custom op gives silent zeros under forward AD and torch.func, so those get the reference.
    """
    device = device_type(first)
    if device not in native.active:
        if not torch.compiler.is_compiling():
            native.warn_if_missing(device)
        return False
    if type(first) not in _PLAIN_TYPES:
        return False
    for tensor in others:
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            return False
    return not (is_transformed() or is_exporting())


def use_backward_kernel(first: Tensor, *others: Tensor | None) -> bool:
    """As use_kernel, in a backward pass: `create_graph=True` needs the reference too."""
    if torch.compiler.is_compiling():
        return True
    return not torch.is_grad_enabled() and use_kernel(first, *others)


def needs_grad(*tensors: Tensor | None) -> bool:
    """False where a call can skip its autograd.Function, and the cost of that."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply(*args)`, less its checks for torch.func, which use_kernel has ruled out."""
    if torch.compiler.is_compiling():
        return function.apply(*args)
    return bare_apply(function)(*args)


def reference_gradients(
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor | None],
    settings: Sequence[object],
    grad_output: Tensor,
) -> list[Tensor | None]:
    """Differentiates `function(*tensors, *settings)` by autograd, in a kernel op's backward."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these partial derivatives, even where one input was computed from another.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        output = function(*aliases, *settings)
    sources = [alias for alias in aliases if alias is not None and alias.requires_grad]
    found = iter(torch.autograd.grad(output, sources, grad_output, create_graph=create_graph))
    return [next(found) if alias is not None and alias.requires_grad else None for alias in aliases]
