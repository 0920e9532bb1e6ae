"""Decides what becomes of a module that has no children."""

import re

from torch import nn

from fusezoo.layers._stock import original
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Match, TorchLayer
from fusezoo.layers._swap.leaves.formulas import Silu
from fusezoo.layers._swap.leaves.probe import NO_FORMULA, match_by_probing
from fusezoo.layers._swap.retype import FUSED_LAYERS, has_body, stock_of

_DESCRIPTIONS = {
    nn.LayerNorm: "FusedLayerNorm",
    nn.RMSNorm: "FusedRMSNorm",
    nn.Dropout: "FusedDropout; masks differ from stock's for the same seed",
}
# A name never decides a swap. It only decides whether a module that is left alone is worth a line
# in the report.
_NOTABLE_LEAF = re.compile(r"norm|gelu|dropout", re.IGNORECASE)
_NOTABLE_PARENT = re.compile(r"Norm(\dd|Act\w*|Gated)?$")


def match_leaf(module: nn.Module) -> Match | None:
    cls = stock_of(module)
    for base in FUSED_LAYERS:
        if isinstance(module, base) and cls.forward is original(base):
            return Match((TorchLayer(),), _DESCRIPTIONS[base])
    if _has_children(module):
        return None
    try:
        if isinstance(module, nn.Dropout):
            raise UnsuitableError("it has its own forward")
        known: tuple[type, ...] = (nn.GELU, *FUSED_LAYERS)
        if cls.__module__.startswith("torch.") and not isinstance(module, known):
            raise UnsuitableError("there is no fused kernel for it")
        match = match_by_probing(module)
        if isinstance(match.fusions[0], Silu):
            raise UnsuitableError(NO_FORMULA)
        return match
    except UnsuitableError:
        if isinstance(module, tuple(FUSED_LAYERS)) or _NOTABLE_LEAF.search(cls.__name__):
            raise
        return None


def list_compound_norm(module: nn.Module) -> None:
    """For last, since a module such as a `PostNorm` may turn out to be a block."""
    is_notable = isinstance(module, tuple(FUSED_LAYERS)) or _NOTABLE_PARENT.search(
        stock_of(module).__name__
    )
    if is_notable and _has_children(module) and not has_body(module):
        raise UnsuitableError("it has its own forward over child modules")


def _has_children(module: nn.Module) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())
