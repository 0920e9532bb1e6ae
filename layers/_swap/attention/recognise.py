"""Which modules get the attention kernel, and why one that attends does not."""

import re

import torch
from torch import nn

from fusezoo.layers._swap.attention.reach import reach_of
from fusezoo.layers._swap.attention.scope import Attention, Caller
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Match
from fusezoo.layers._swap.retype import stock_of
from fusezoo.layers._swap.rules import match_rule
from fusezoo.layers.dropout import FusedDropout

_NAMED_SO = re.compile("attention|attn", re.IGNORECASE)
_WRITTEN_OUT = "its attention is written out, not a call of scaled_dot_product_attention"


def match_attention(module: nn.Module) -> Match | None:
    caller = _caller(module)
    # A rule for the class has the last word, and raises if it says to leave the class alone.
    if caller is None or match_rule(stock_of(module)):
        return None
    dropouts = {n: m for n, m in module.named_children() if isinstance(m, nn.Dropout)}
    fused = tuple(name for name, child in dropouts.items() if isinstance(child, FusedDropout))
    drops = len(fused) == len(dropouts) and not _has_rule(nn.Dropout)
    notes = ["attention on the CPU"]
    if caller is Caller.MULTIHEAD:
        notes[0] += ", if need_weights=False; inference stays with torch"
    notes.append("dropout masks differ from stock's" if drops else "with dropout it stays torch's")
    # An attention reads its dropout layer's `p`, and never calls that layer.
    return Match((Attention(caller, drops),), "; ".join(notes), fused if drops else ())


def match_stored_attention(module: nn.Module, drops: bool) -> Match | None:
    """A pickled module keeps the dropout masks that it had, whatever the rules say now."""
    caller = _caller(module)
    return Match((Attention(caller, drops),), "") if caller else None


def _has_rule(cls: type[nn.Module]) -> bool:
    try:
        return match_rule(cls) is not None
    except UnsuitableError:
        return True


def _caller(module: nn.Module) -> Caller | None:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    reach = reach_of(module)
    # torch's own forward shows only as its name. The quantizable one writes its attention out.
    inherits = isinstance(module, nn.MultiheadAttention) and "forward" in reach.names
    if inherits and not type(module).__module__.startswith("torch.ao."):
        return Caller.MULTIHEAD
    if "ALL_ATTENTION_FUNCTIONS" in reach.names:
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa") or "eager"
        if "sdpa" in chosen:
            return Caller.TRANSFORMERS
        if "eager" in chosen:
            raise UnsuitableError(f'{_WRITTEN_OUT} (attn_implementation is "{chosen}")')
        raise UnsuitableError(f'its attn_implementation is "{chosen}", not "sdpa"')
    if reach.names & {"scaled_dot_product_attention", "multi_head_attention_forward"}:
        return Caller.OTHER
    least = 1 if _NAMED_SO.search(stock_of(module).__name__) else 2
    has_softmax = "softmax" in reach.names or any(
        isinstance(child, nn.Softmax) for child in module.children()
    )
    if has_softmax and reach.products >= least:
        raise UnsuitableError(_WRITTEN_OUT)
    return None
