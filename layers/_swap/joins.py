"""Runs neighbouring child modules of a block as one kernel, whenever nobody could tell.

Skipping a module's `__call__` is safe only while it is exactly the class that we know and has no
hooks. That can change at any time (a hook is added, LoRA wraps a Linear, FSDP shards it), so it is
checked on every call, and otherwise the modules are called as the stock block calls them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fusezoo import ops
from fusezoo.layers._swap.leaves import Gelu, is_ordinary
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.layer_norm import FusedLayerNorm
from fusezoo.ops import _matmul
from fusezoo.ops._core.paths import use_kernel

_LINEAR = ("torch.nn.modules.linear", "Linear")
_TRANSPOSED_LINEAR = ("transformers.pytorch_utils", "Conv1D")
_PLAIN = (nn.Parameter, Tensor, type(None))


class Transparent:
    """Base of the wrappers that may stand in `module.forward` without counting as an observer."""


def is_unobserved(module: nn.Module) -> bool:
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or ("forward" in module.__dict__ and not isinstance(module.forward, Transparent))
    )


def _linear_kind(module: Any) -> tuple[str, str] | None:
    if not isinstance(module, nn.Module):
        return None
    return getattr(type(module).forward, "__module__", ""), type(module).__name__


def is_linear(module: Any) -> bool:
    return _linear_kind(module) in (_LINEAR, _TRANSPOSED_LINEAR)


def gelu_of(module: Any) -> Gelu | None:
    fusion = getattr(type(module), "_fusezoo_fusion", None)
    return fusion if isinstance(fusion, Gelu) else None


def can_join_norm(dropout: Any, norm: Any) -> bool:
    return (
        type(dropout) is FusedDropout
        and type(norm) is FusedLayerNorm
        and len(norm.normalized_shape) == 1
    )


def takes_kernels(input: Any) -> bool:
    return is_ordinary(input) and use_kernel(input)


def _operands(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """The `(out, in)` weight and the bias of a linear layer that need not be called."""
    if not (is_linear(module) and is_unobserved(module)):
        return None
    weight, bias = module.weight, module.bias
    # Quantised and sharded weights are tensor subclasses.
    if type(weight) not in _PLAIN or type(bias) not in _PLAIN or weight.layout != torch.strided:
        return None
    return weight if _linear_kind(module) == _LINEAR else weight.T, bias


def _project(module: Any, input: Any) -> tuple[Tensor, Tensor | None]:
    """`module(input)` as a product and a bias that is still to be added, where it can be split."""
    operands = _operands(module) if is_ordinary(input) else None
    if operands is None:
        return module(input), None
    weight, bias = operands
    return _matmul.fastest_linear(input, weight), bias


def call(module: Any, input: Any) -> Any:
    """`module(input)`"""
    operands = _operands(module) if _matmul.IS_FASTER and is_ordinary(input) else None
    if operands is not None and _matmul.suits(input, *operands):
        return _matmul.linear(input, *operands)
    return module(input)


def linear_gelu(linear: Any, activation: Any, input: Any) -> Any:
    """`activation(linear(input))`"""
    gelu = gelu_of(activation)
    if gelu is None or not (is_unobserved(activation) and gelu.covers(activation, input)):
        return activation(call(linear, input))
    product, bias = _project(linear, input)
    if bias is None:
        return activation(product)
    output = gelu.run(activation, product.contiguous(), (bias,))
    return activation(_add_bias(product, bias)) if output is NotImplemented else output


def linear_exact_gelu(linear: Any, input: Tensor) -> Tensor:
    """`F.gelu(linear(input))`"""
    return ops.bias_gelu(*_project(linear, input))


def add_norm(
    input: Tensor, dropout: Any, residual: Tensor, norm: Any, *, linear: Any = None
) -> tuple[Tensor, Tensor]:
    """`(norm(total), total)` for `total = dropout(linear(input)) + residual`."""
    joined = can_join_norm(dropout, norm) and is_unobserved(dropout) and is_unobserved(norm)
    bias = None
    if linear is not None:
        input, bias = _project(linear, input) if joined else (call(linear, input), None)
    if joined and is_ordinary(input) and is_ordinary(residual) and input.shape == residual.shape:
        return ops.residual_norm(
            input,
            residual,
            bias,
            norm.weight,
            norm.bias,
            p=dropout.p,
            training=dropout.training,
            eps=norm.eps,
        )
    total = dropout(_add_bias(input, bias)) + residual
    return norm(total), total


def _add_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias.to(product.dtype)
