"""Fused ops as functions."""

from fusezoo.ops.bias_gelu import bias_gelu
from fusezoo.ops.det import det, slogdet
from fusezoo.ops.dropout import dropout
from fusezoo.ops.layer_norm import layer_norm
from fusezoo.ops.merged_momentum import merged_momentum_
from fusezoo.ops.residual_bias import residual_bias
from fusezoo.ops.residual_norm import residual_norm
from fusezoo.ops.rms_norm import rms_norm

__all__ = [
    "bias_gelu",
    "det",
    "dropout",
    "layer_norm",
    "merged_momentum_",
    "residual_bias",
    "residual_norm",
    "rms_norm",
    "slogdet",
]
