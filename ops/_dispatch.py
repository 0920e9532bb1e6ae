"""The one place that chooses between an op's kernel and its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusezoo.ops import _native

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_transforms_active = torch._C._are_functorch_transforms_active
# Old releases answer is_exporting() with True under torch.compile too. New ones have no such flag.
_READS_EXPORT_FLAG = torch.__version__ < "2.13"


def is_exporting() -> bool:
    """Whether a graph is being recorded that has to run without fusezoo."""
    compiler = torch.compiler
    exporting = compiler._is_exporting_flag if _READS_EXPORT_FLAG else compiler.is_exporting()
    return exporting or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def is_transformed() -> bool:
    """Whether forward AD or a torch.func transform is at work."""
    return _transforms_active() or forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES


def use_kernel(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a kernel may take these tensors. `first` decides the device.

    A custom op gives silent zeros under forward AD and torch.func, so those get the reference.
    """
    device_type = "cpu" if first.is_cpu else first.device.type
    if device_type not in _native.active:
        if not torch.compiler.is_compiling():
            _native.warn_if_missing(device_type)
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
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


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
