"""Declares the kernels to torch, with the shapes and dtypes of their outputs for torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusezoo.ops._core.private import bare_call

_library = torch.library.Library("fusezoo", "FRAGMENT")


def define(
    schema: str, fake: Callable[..., Any], in_python: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Calls `torch.ops.fusezoo.<schema>`, which the libraries implement, or else `in_python`."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.register_fake(f"fusezoo::{name}", fake, lib=_library)
    if in_python is not None:
        _library.impl(name, in_python, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fusezoo, name).default
    bare = bare_call(op)
    return lambda *args: op(*args) if is_dynamo_compiling() else bare(*args)


def dense_like(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape, dtype=dtype)
