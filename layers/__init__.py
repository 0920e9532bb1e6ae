"""Fused ops as modules."""

from fusezoo.layers._swap import SwapError, SwapReport, register_swap_rule, swap
from fusezoo.layers.bias_gelu import BiasGELU
from fusezoo.layers.cross_entropy import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
from fusezoo.layers.det import Det, DetHead, SlogDet, SlogDetHead
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.gates import GeGLU, SwiGLU
from fusezoo.layers.layer_norm import FusedLayerNorm
from fusezoo.layers.residual_bias import ResidualBias
from fusezoo.layers.residual_norm import ResidualNorm
from fusezoo.layers.rms_norm import FusedRMSNorm
from fusezoo.layers.rotary import RotaryEmbedding

__all__ = [
    "BiasGELU",
    "Det",
    "DetHead",
    "FusedCrossEntropyLoss",
    "FusedDropout",
    "FusedLayerNorm",
    "FusedLinearCrossEntropyLoss",
    "FusedRMSNorm",
    "GeGLU",
    "ResidualBias",
    "ResidualNorm",
    "RotaryEmbedding",
    "SlogDet",
    "SlogDetHead",
    "SwapError",
    "SwapReport",
    "SwiGLU",
    "register_swap_rule",
    "swap",
]
