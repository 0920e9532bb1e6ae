"""The op on `(batch, heads, rows, width)` tensors: our kernel, torch's, or the reference."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fusezoo.ops._core import native
from fusezoo.ops._core.op import Op, reference_gradients
from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops.attention import kernels
from fusezoo.ops.dropout import reference_factors
from fusezoo.ops.reference import attention as reference
from fusezoo.ops.reference import dropout as dropout_reference

Lengths = dict[tuple[torch.dtype, bool], int]


def lengths_left_to_torch(features: Any, backends: tuple[str, ...]) -> Lengths:
    """For a dtype, causal or not: from what length torch's kernel has instructions that ours lacks.

    Ours multiplies in float32. Matrix units are many times faster than that, and bfloat16 dot
    products twice as fast, which skipping half of a causal matrix makes up for.
    """
    lengths: Lengths = {}
    if any(features.get(name) for name in ("avx512_bf16", "bf16")):
        lengths[torch.bfloat16, False] = 512
    for name, dtype in (("amx_bf16", torch.bfloat16), ("amx_fp16", torch.float16)):
        if features.get(name):
            lengths |= {(dtype, False): 128, (dtype, True): 256}
    if backends[-1] == "baseline":  # which has no fused multiply-add
        for dtype in (torch.float32, torch.float64):
            lengths |= {(dtype, False): 64, (dtype, True): 64}
    return lengths


_FEATURES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
LEFT_TO_TORCH = lengths_left_to_torch(_FEATURES, native.cpu_backends())


def torch_is_faster(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    """Without dropout or a mask that learns, as only then torch has a tiled kernel."""
    if not (LEFT_TO_TORCH and query.is_cpu):
        return False
    is_cast = query.dtype != torch.float64 and torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if is_cast else query.dtype
    least = LEFT_TO_TORCH.get((dtype, causal))
    return (
        least is not None
        and query.shape[-2] >= least
        and key.shape[-2] >= least
        and query.shape[-1] == value.shape[-1]
    )


def _has_kernel(*tensors: Any) -> bool:
    return tensors[0].is_cpu and use_kernel(*tensors)


def _torchs(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, causal: bool, scale: Any
) -> Tensor:
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.to(query.dtype)
    if mask is not None and causal:
        hidden = False if mask.dtype == torch.bool else -torch.inf
        mask, causal = mask.where(reference.causal_mask(query, key), hidden), False
    if scale is not None and scale <= 0:  # torch would scale the -inf of a causal mask too
        query, scale = query * scale, 1.0
    grouped = bool(query.shape[1] != key.shape[1])
    return scaled_dot_product_attention(
        query, key, value, mask, p, causal, scale=scale, enable_gqa=grouped
    )


def _reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, causal: bool, scale: Any
) -> Tensor:
    keep_factors = partial(reference_factors, p=p) if p else None
    return reference.attention(query, key, value, mask, causal, scale, keep_factors)


def _graph_backward(grad: Tensor, *saved: Any) -> list[Any]:
    *tensors, seed, _output, _statistics, p, causal, scale, _ = saved

    def keep_factors(weights: Tensor) -> Tensor:
        words = dropout_reference.draw_mask(weights.numel(), seed, p)
        return dropout_reference.keep_factors(words, weights, p)

    settings = causal, scale, keep_factors if p else None
    return reference_gradients(reference.attention, tuple(tensors), settings, grad)


_op = partial(
    Op,
    "Attention",
    _reference,
    kernel=kernels.infer,
    forward=kernels.forward,
    backward=kernels.backward,
    graph_backward=_graph_backward,
    stand_in=_torchs,
    accepts=_has_kernel,
)
# The reference cannot take over torch's second derivatives where torch drew the mask.
_DROPPING: Op[Tensor] = _op()
_PLAIN: Op[Tensor] = _op(stand_in_differentiates_once=True)
_TORCHS: Op[Tensor] = _op(stand_in_differentiates_once=True, accepts=lambda *_: False)


def run(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, causal: bool, scale: Any
) -> Tensor:
    if mask is not None and mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    op = _DROPPING if p else _PLAIN
    # torch's gradient is wrong for a row that an additive mask hides with finfo.min.
    is_simple = not p and (mask is None or mask.dtype == torch.bool)
    if is_simple and torch_is_faster(query, key, value, causal):
        op = _TORCHS
    return op.run((query, key, value, mask), (p, causal, scale))
