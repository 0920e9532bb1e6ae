"""Confirms a new forward by its numbers, against the old one, on a small stand-in for the block."""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._swap.blocks import joins
from fusezoo.layers._swap.blocks.patterns import is_applied
from fusezoo.layers._swap.blocks.tracer import Step, Trace
from fusezoo.layers._swap.errors import unknown_block
from fusezoo.layers._swap.retype import stock_of
from fusezoo.layers._swap.state import probing
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.layer_norm import FusedLayerNorm

_WIDTH = 24


class _Mixer:
    """Plays a child that has no kernel. Its output tells which tensors came in which places."""

    def __init__(self, child: Any, outputs: int | None) -> None:
        self.child, self.outputs = child, outputs
        self.phase = float(torch.rand(()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.child, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = enumerate((*args, *(kwargs[name] for name in sorted(kwargs))), 1)
        total = sum((x / place + self.phase).sin() for place, x in inputs if isinstance(x, Tensor))
        return tuple(total + item for item in range(self.outputs)) if self.outputs else total


def _stand_in(step: Step, trace: Trace) -> Any:
    child = step.callee
    if type(child) is FusedDropout:
        return FusedDropout(0.25).train(joins.takes_kernels(torch.empty(0)))
    if is_applied(step) and joins.is_gelu(child):
        return nn.functional.gelu
    if joins.is_linear(child):
        return nn.LazyLinear(_WIDTH, dtype=torch.float64)
    if type(child) is FusedLayerNorm:
        norm = FusedLayerNorm(_WIDTH, dtype=torch.float64)
        for parameter in norm.parameters():
            parameter.normal_()
        return norm
    outputs = None
    for reader in (s for s in trace.steps if s.operands[:1] == step.targets):
        if reader.unpacks or reader.template == "{}[{}]":
            outputs = len(reader.targets) if reader.unpacks else 4
    return _Mixer(child, outputs)


def _replica(block: nn.Module, trace: Trace) -> nn.Module:
    """Attributes hide the children and tensors, so the block's own are never run."""
    replica = object.__new__(stock_of(block))
    vars(replica).update(vars(block))
    vars(replica).update({s.child: _stand_in(s, trace) for s in trace.steps if s.child})
    for name, tensor in trace.tensors.items():
        shape = [size if size == 1 else _WIDTH for size in tensor.shape]
        vars(replica)[name] = torch.randn(shape, dtype=torch.float64)
    return replica


def confirm(
    block: nn.Module, trace: Trace, own: FunctionType, new: FunctionType, **settings: Any
) -> None:
    """`settings` are attributes that the stand-in has in place of the block's."""
    with probing(), torch.no_grad():
        torch.default_generator.manual_seed(0)
        replica = _replica(block, trace)
        vars(replica).update(settings)
        _, *parameters = inspect.signature(own, follow_wrapped=False).parameters.values()
        inputs = {
            parameter: torch.randn(2, 3, _WIDTH, dtype=torch.float64)
            for parameter in parameters
            if parameter.kind is not parameter.VAR_KEYWORD
            and (parameter.default is parameter.empty or parameter is parameters[0])
        }
        outputs = []
        try:
            for forward in (own, own, new):  # the first run builds the lazy layers
                torch.default_generator.manual_seed(1)
                args = [t.clone() for p, t in inputs.items() if p.kind is not p.KEYWORD_ONLY]
                kwargs = {p.name: t.clone() for p, t in inputs.items() if p.kind is p.KEYWORD_ONLY}
                outputs.append(forward(replica, *args, **kwargs))
        except Exception as error:
            raise unknown_block(f"it rejects a probe ({type(error).__name__})") from error
    try:
        torch.testing.assert_close(*outputs[1:])
    except (AssertionError, TypeError, ValueError) as error:
        raise unknown_block("on a probe, it differs from what was traced") from error
