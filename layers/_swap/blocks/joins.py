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
from fusezoo.layers._swap.leaves import Gelu, Leaf, Norm, is_ordinary
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.layer_norm import FusedLayerNorm
from fusezoo.layers.rms_norm import FusedRMSNorm
from fusezoo.ops import _matmul
from fusezoo.ops._core.paths import is_plain, use_kernel
from fusezoo.ops._core.private import has_hooks
from fusezoo.ops.reference._precision import compute_dtype, widened

_CALL = nn.Module.__call__
_GELU = nn.functional.gelu
_DROPOUT, _FUSED_DROPOUT = original(nn.Dropout), FusedDropout.forward
_NORM, _FUSED_NORM = original(nn.LayerNorm), FusedLayerNorm.forward
_RMS_NORM, _FUSED_RMS_NORM = original(nn.RMSNorm), FusedRMSNorm.forward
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


def has_linear(module: Any) -> bool:
    """True also of a linear layer that LoRA or a quantiser has wrapped or replaced."""
    return isinstance(module, nn.Module) and any(
        is_linear(part) or isinstance(part, nn.Linear) or "Linear" in type(part).__name__
        for part in module.modules()
    )


def _leaf_of(module: Any) -> Leaf | None:
    fusions: Any = getattr(type(module), "_fusezoo_fusions", ())
    return fusions[0] if len(fusions) == 1 and isinstance(fusions[0], Leaf) else None


def _is_intact(leaf: Any) -> bool:
    """Whether calling a probed module would compute the formula found, and nothing else."""
    is_intact = (
        is_unobserved(leaf, type(leaf)._fusezoo_forward) and leaf._fusezoo_assumptions_hold()
    )
    return as_in_forward(is_intact, leaf, "joined")


def gelu_of(module: Any) -> Gelu | None:
    leaf = _leaf_of(module)
    return leaf if isinstance(leaf, Gelu) else None


def is_gelu(function: Any) -> bool:
    return function is _GELU or gelu_of(function) is not None


def can_join_norm(dropout: Any, norm: Any) -> bool:
    return (
        type(dropout) is FusedDropout
        and type(norm) is FusedLayerNorm
        and len(norm.normalized_shape) == 1
    )


def is_rms_norm(norm: Any) -> bool:
    """Whether it is a swapped one, over the last dimension and with no bias."""
    if type(norm) is FusedRMSNorm:
        return len(norm.normalized_shape) == 1
    leaf = _leaf_of(norm)
    return (
        isinstance(leaf, Norm) and leaf.formula == "rms" and len(leaf.shape) < 2 and not leaf.bias
    )


def can_skip_dropout(dropout: Any) -> bool:
    return type(dropout) is FusedDropout and as_in_forward(
        nn.Dropout.forward is _DROPOUT and is_unobserved(dropout, _FUSED_DROPOUT), dropout, "joined"
    )


def operands_of(module: Any) -> tuple[Tensor, Tensor | None] | None:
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
    operands = operands_of(module) if is_ordinary(input) else None
    if operands is None:
        return module(input), None
    weight, bias = operands
    return _matmul.fastest_linear(input, weight), bias


def _add_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias.to(product.dtype)


def linear_gelu(linear: Any, activation: Any, input: Any) -> Any:
    """`activation(linear(input))`"""
    gelu = gelu_of(activation)
    if not (activation is _GELU if gelu is None else _is_intact(activation)):
        return activation(linear(input))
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
        input, bias = _project(linear, input) if is_joined else (linear(input), None)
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


def add_rms_norm(dropout: Any, norm: Any, input: Any, residual: Any, order: int) -> tuple[Any, Any]:
    """As `add_norm`, for an RMS norm and without a linear layer."""
    settings = None
    if is_ordinary(input) and is_ordinary(residual) and input.shape == residual.shape:
        # torch lays a sum out as its first term, and the kernel in rows.
        is_in_rows = (input if order == 1 else residual).is_contiguous()
        if is_in_rows and input.dim() and input.device == residual.device:
            settings = _rms_settings(norm, input, residual)
    p = 0.0
    if dropout is not None:
        is_skipped = settings and input.is_contiguous() and can_skip_dropout(dropout)
        if not is_skipped or dropout.inplace:
            return add_rms_norm(None, norm, dropout(input), residual, order)
        p = dropout.p if dropout.training else 0.0
    if settings is None:
        total = input + residual if order == 1 else residual + input
        return norm(total), total
    if dropout is None and input.element_size() > residual.element_size():
        input, residual = residual, input  # the kernel takes a 16-bit term first
    weight, eps, dtype = settings
    output, total = ops.residual_norm(input, residual, None, weight, p=p, eps=eps, kind="rms")
    return output if dtype in (None, output.dtype) else output.to(dtype), total


def _rms_settings(norm: Any, *terms: Tensor) -> tuple[Any, float, Any] | None:
    """The weight, eps and output dtype of a norm that need not be called on the terms' sum."""
    first, second = terms
    like = first if first.element_size() > second.element_size() else second
    if not is_rms_norm(norm) or like.dtype != torch.promote_types(first.dtype, second.dtype):
        return None
    if type(norm) is FusedRMSNorm:
        is_intact = nn.RMSNorm.forward is _RMS_NORM and is_unobserved(norm, _FUSED_RMS_NORM)
        if (
            not as_in_forward(is_intact, norm, "joined")
            or like.shape[-1] != norm.normalized_shape[0]
        ):
            return None
        weight, offset, dtype = norm.weight, norm.weight_offset, None
        eps = torch.finfo(compute_dtype(like.dtype)).eps if norm.eps is None else norm.eps
    else:
        leaf: Any = _leaf_of(norm)
        tensors = leaf.tensors(norm) if _is_intact(norm) and leaf.covers(like) else None
        # A norm that widens its output does so before it rounds.
        if tensors is None or leaf.stock_dtype(norm, like, tensors) != like.dtype:
            return None
        weight, offset, eps, dtype = tensors[0], leaf.weight_offset, leaf.eps, like.dtype
    if not use_kernel(first, second, weight):
        return None
    return widened(weight) + offset if offset and weight is not None else weight, eps, dtype
