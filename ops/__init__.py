"""Fused ops as functions."""

from fusezoo.ops.attention import attention
from fusezoo.ops.bias_gelu import bias_gelu
from fusezoo.ops.cross_entropy import cross_entropy, linear_cross_entropy
from fusezoo.ops.det import det, slogdet
from fusezoo.ops.dropout import dropout
from fusezoo.ops.gates import geglu, swiglu
from fusezoo.ops.layer_norm import layer_norm
from fusezoo.ops.merged_momentum import merged_momentum_
from fusezoo.ops.residual_bias import residual_bias
from fusezoo.ops.residual_norm import residual_norm
from fusezoo.ops.rms_norm import rms_norm
from fusezoo.ops.rotary import rotary

__all__ = [
    "attention",
    "bias_gelu",
    "cross_entropy",
    "det",
    "dropout",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "merged_momentum_",
    "residual_bias",
    "residual_norm",
    "rms_norm",
    "rotary",
    "slogdet",
    "swiglu",
]
