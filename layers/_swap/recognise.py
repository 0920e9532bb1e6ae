"""Decides what becomes of a module: a match, None if it is of no interest, or UnsuitableError."""

import re

import torch
from torch import nn

from fusezoo.layers._swap.encoder_layer import match_encoder_layer
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.gpt2 import match_gpt2_block
from fusezoo.layers._swap.probe import Prober
from fusezoo.layers._swap.retype import FUSED_LAYERS, Match, class_of, is_fused
from fusezoo.layers._swap.rules import match_rule
from fusezoo.layers._swap.sublayers import match_chain, match_post_norm

_DESCRIPTIONS = {
    nn.LayerNorm: "FusedLayerNorm",
    nn.RMSNorm: "FusedRMSNorm",
    nn.Dropout: "FusedDropout; masks differ from stock's for the same seed",
}
# A name never decides a swap. It only decides whether a module that is left alone is worth a line
# in the report.
_NOTABLE_LEAF = re.compile(r"norm|gelu|dropout", re.IGNORECASE)
_NOTABLE_PARENT = re.compile(r"Norm(\dd|Act\w*|Gated)?$")


def match_layer(module: nn.Module, prober: Prober) -> Match | None:
    if is_fused(module):
        raise UnsuitableError("already fused")
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsuitableError("it is compiled TorchScript")
    return _if_free(module, match_rule(class_of(module)) or _match_built_in(module, prober))


def match_block(module: nn.Module) -> Match | None:
    """Call it once the module's children are swapped."""
    for adapter in (match_encoder_layer, match_gpt2_block, match_post_norm, match_chain):
        if match := adapter(module):
            return _if_free(module, match)
    return None


def _match_built_in(module: nn.Module, prober: Prober) -> Match | None:
    cls = class_of(module)
    for base in FUSED_LAYERS:
        unpatched = base.forward.__module__ == base.__module__
        if isinstance(module, base) and cls.forward is base.forward and unpatched:
            return Match(None, _DESCRIPTIONS[base])
    try:
        if isinstance(module, nn.Dropout):
            raise UnsuitableError("it has its own forward")
        known: tuple[type, ...] = (nn.GELU, *FUSED_LAYERS)
        if cls.__module__.startswith("torch.") and not isinstance(module, known):
            raise UnsuitableError("there is no fused kernel for it")
        return prober.match(module)
    except UnsuitableError:
        is_parent = any(name != "parametrizations" for name in module._modules)
        notable = _NOTABLE_PARENT if is_parent else _NOTABLE_LEAF
        if isinstance(module, tuple(FUSED_LAYERS)) or notable.search(cls.__name__):
            raise
        return None


def _if_free(module: nn.Module, match: Match | None) -> Match | None:
    if match is not None:
        if "forward" in vars(module):
            raise UnsuitableError("its forward is replaced on the instance; swap before that")
        if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            raise UnsuitableError("FSDP owns its class; swap before sharding")
    return match
