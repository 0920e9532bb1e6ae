"""Which way a call goes: to a kernel, to torch's own op as its stand-in, or to the reference."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core import native
from fusezoo.ops._core.private import bare_apply, is_intercepted

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def device_type(tensor: Tensor) -> str:
    """`tensor.device.type`, which builds its string anew at each call."""
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type


def is_plain(tensor: Tensor | None) -> bool:
    return type(tensor) in _PLAIN_TYPES


def use_kernel(*tensors: Any) -> bool:
    """Whether a kernel may take these tensors. The first decides the device; others may be None.

    A custom op gives silent zeros under forward AD and torch.func, so those get the reference.
    """
    device = device_type(tensors[0])
    if device not in native.active:
        if not torch.compiler.is_compiling():
            native.warn_if_missing(device)
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return not is_intercepted()


def uses_stand_in(*tensors: Tensor | None) -> bool:
    """Whether torch's own op serves these tensors, if no kernel does."""
    return not (native.forced_reference or is_intercepted()) and all(map(is_plain, tensors))


def use_backward_kernel(*grads: Tensor | None) -> bool:
    """As use_kernel, in a backward pass: `create_graph=True` needs the reference too."""
    return (not torch.is_grad_enabled() and use_kernel(*grads)) or torch.compiler.is_compiling()


def needs_grad(*tensors: Tensor | None) -> bool:
    """False where a call can skip its autograd.Function, and the cost of that."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def apply(function: Any, *args: Any) -> Any:
    """`function.apply(*args)`, less its checks for torch.func, which use_kernel has ruled out."""
    return (function.apply if torch.compiler.is_compiling() else bare_apply(function))(*args)
