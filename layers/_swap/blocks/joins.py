"""Runs neighbouring child modules of a block as one kernel, whenever nobody could tell.

Skipping a module's `__call__` is safe only while it is exactly the class that we know, unpatched
and without hooks. That can change at any time (a hook is added, LoRA wraps a Linear, FSDP shards
it), so it is checked on every call, and otherwise the modules are called as the stock block calls
them. Both ways draw the same dropout masks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusezoo import ops
from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._stock import original
from fusezoo.layers._swap.fusion import Method
from fusezoo.layers._swap.leaves import Gelu, is_ordinary
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.layer_norm import FusedLayerNorm
from fusezoo.ops import _matmul
from fusezoo.ops._core.paths import is_plain, use_kernel
from fusezoo.ops._core.private import has_hooks

_CALL = nn.Module.__call__
_GELU = nn.functional.gelu
_DROPOUT, _FUSED_DROPOUT = original(nn.Dropout), FusedDropout.forward
_NORM, _FUSED_NORM = original(nn.LayerNorm), FusedLayerNorm.forward
# The forward of each linear class, and whether its weight is (in, out).
_LINEARS: dict[type, tuple[Any, bool]] = {nn.Linear: (original(nn.Linear), False)}


class Transparent:
    """Base of the wrappers that may stand in `module.forward` without counting as an observer."""

    def watch(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a method that does the forward's work."""
        raise NotImplementedError


def is_unobserved(module: nn.Module, forward: Any) -> bool:
    """Whether calling `module` would run the function `forward`, and nothing else."""
    cls = type(module)
    return (
        cls.forward is forward
        and cls.__call__ is _CALL
        and not has_hooks(module)
        and ("forward" not in module.__dict__ or isinstance(module.forward, Transparent))
    )


def takes_kernels(input: Any) -> bool:
    return isinstance(input, Tensor) and use_kernel(input)


def is_linear(module: Any) -> bool:
    """Also learns of transformers' Conv1D, which cannot be imported here."""
    cls = type(module)
    is_conv1d = (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if is_conv1d and "forward" in vars(cls) and original(cls):
        _LINEARS.setdefault(cls, (cls.forward, True))
    return cls in _LINEARS


def gelu_of(module: Any) -> Gelu | None:
    fusions: Any = getattr(type(module), "_fusezoo_fusions", ())
    return fusions[0] if len(fusions) == 1 and isinstance(fusions[0], Gelu) else None


def is_gelu(function: Any) -> bool:
    return function is _GELU or gelu_of(function) is not None


def can_join_norm(dropout: Any, norm: Any) -> bool:
    return (
        type(dropout) is FusedDropout
        and type(norm) is FusedLayerNorm
        and len(norm.normalized_shape) == 1
    )


def _operands(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """The `(out, in)` weight and the bias of a linear layer that need not be called."""
    if type(module) not in _LINEARS:
        return None
    forward, is_transposed = _LINEARS[type(module)]
    if not as_in_forward(is_unobserved(module, forward), module, "joined"):
        return None
    weight, bias = module.weight, module.bias
    # Quantised and sharded weights are tensor subclasses.
    if not (is_plain(weight) and is_plain(bias)) or weight.layout != torch.strided:
        return None
    return weight.T if is_transposed else weight, bias


def _project(module: Any, input: Any) -> tuple[Tensor, Tensor | None]:
    """`module(input)` as a product and a bias that is still to be added, where it can be split."""
    operands = _operands(module) if is_ordinary(input) else None
    if operands is None:
        return module(input), None
    weight, bias = operands
    return _matmul.fastest_linear(input, weight), bias


def _add_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias.to(product.dtype)


def call(module: Any, input: Any) -> Any:
    """`module(input)`"""
    may_suit = _matmul.IS_FASTER and is_ordinary(input) and input.is_cpu
    operands = _operands(module) if may_suit else None
    if operands is not None and _matmul.suits(input, *operands):
        return _matmul.linear(input, *operands)
    return module(input)


def linear_gelu(linear: Any, activation: Any, input: Any) -> Any:
    """`activation(linear(input))`"""
    gelu = gelu_of(activation)
    if gelu is None:
        is_joined = activation is _GELU
    else:
        is_intact = is_unobserved(activation, type(activation)._fusezoo_forward)
        is_intact = is_intact and activation._fusezoo_assumptions_hold()
        is_joined = as_in_forward(is_intact, activation, "joined")
    if not is_joined:
        return activation(call(linear, input))
    product, bias = _project(linear, input)
    if gelu is None:
        return ops.bias_gelu(product, bias) if is_ordinary(product) else activation(product)
    output = None if bias is None else gelu.run(activation, product.contiguous(), (bias,))
    return activation(_add_bias(product, bias)) if output is None else output


def add_norm(
    linear: Any, dropout: Any, norm: Any, input: Any, residual: Any, order: int, keeps_sum: bool
) -> tuple[Any, Any]:
    """`(norm(total), total)` for `total = dropout(linear(input)) + residual`.

    `linear` and `dropout` may be None. `order` is -1 where the residual is the first term.
    """
    is_joined = can_join_norm(dropout, norm) and as_in_forward(
        nn.Dropout.forward is _DROPOUT
        and nn.LayerNorm.forward is _NORM
        and is_unobserved(dropout, _FUSED_DROPOUT)
        and is_unobserved(norm, _FUSED_NORM),
        norm,
        "joined",
    )
    bias = None
    if linear is not None:
        input, bias = _project(linear, input) if is_joined else (call(linear, input), None)
    if (
        is_joined
        and is_ordinary(input)
        and is_ordinary(residual)
        and input.shape == residual.shape
        # torch lays a sum out as its first term, and the kernel in rows.
        and (not keeps_sum or (input if order == 1 else residual).is_contiguous())
        and (linear is not None or not dropout.inplace)
    ):
        training = dropout.training
        if training and not input.is_contiguous():
            # Alone, the layer lays its mask out in memory order, and the kernel would in rows.
            input, bias, training = ops.dropout(_add_bias(input, bias), dropout.p), None, False
        return ops.residual_norm(
            input,
            residual,
            bias,
            norm.weight,
            norm.bias,
            p=dropout.p,
            training=training,
            eps=norm.eps,
        )
    branch = input if dropout is None else dropout(_add_bias(input, bias))
    total = branch + residual if order == 1 else residual + branch
    return norm(total), total
