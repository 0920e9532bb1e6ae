"""Confirms a new forward by its numbers, against the old one, on a small stand-in for the block."""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._swap.blocks import joins
from fusezoo.layers._swap.blocks.activations import activation_of_module
from fusezoo.layers._swap.blocks.steps import Step, Trace, is_applied
from fusezoo.layers._swap.errors import unknown_block
from fusezoo.layers._swap.leaves.replica import attributes_of
from fusezoo.layers._swap.retype import stock_of
from fusezoo.layers._swap.state import probing
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.layer_norm import FusedLayerNorm
from fusezoo.layers.rms_norm import FusedRMSNorm

_WIDTH = 32
_CUTS = ("chunk", "split", "tensor_split", "narrow")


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


def _stand_in(step: Step, steps: list[Step], probed: set[str]) -> Any:
    child = step.callee
    readers = [other for other in steps if step.targets[0] in other.reads]
    if type(child) is FusedDropout:
        return FusedDropout(0.25).train(joins.takes_kernels(torch.empty(0)))
    if isinstance(child, nn.Module) and activation_of_module(child):
        twin = object.__new__(type(child))  # without its hooks
        nn.Module.__init__(twin)
        vars(twin).update(attributes_of(child))
        return twin
    if step.child in probed or (is_applied(step) and joins.is_gelu(child)):
        return child
    if joins.has_linear(child) and hasattr(child, "out_features") and any(map(_cuts, readers)):
        return nn.LazyLinear(child.out_features, dtype=torch.float64)  # it is cut at real sizes
    if joins.is_linear(child):
        return nn.LazyLinear(_WIDTH, dtype=torch.float64)
    if type(child) is FusedLayerNorm or joins.is_rms_norm(child):
        cls = FusedLayerNorm if type(child) is FusedLayerNorm else FusedRMSNorm
        norm = cls(_WIDTH, dtype=torch.float64)
        for parameter in norm.parameters():
            parameter.normal_()
        return norm
    outputs = None
    for reader in (other for other in readers if other.operands[:1] == step.targets):
        if reader.unpacks or reader.template == "{}[{}]":
            outputs = len(reader.targets) if reader.unpacks else 4
    return _Mixer(child, outputs)


def _cuts(step: Step) -> bool:
    name = getattr(step.callee, "__name__", step.template.removeprefix("{}."))
    return name in _CUTS or (step.template == "{}[{}]" and "slice" in step.operands[1])


def _replica(block: nn.Module, trace: Trace) -> nn.Module:
    """Attributes hide the children and tensors, so the block's own are never run."""
    replica = object.__new__(stock_of(block))
    vars(replica).update(vars(block))
    for steps in trace.paths:
        vars(replica).update({s.child: _stand_in(s, steps, trace.probed) for s in steps if s.child})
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
        # An activation may compute in float32, or have its constants to a few digits.
        torch.testing.assert_close(*outputs[1:], rtol=1e-5, atol=1e-5)
    except (AssertionError, TypeError, ValueError) as error:
        raise unknown_block("on a probe, it differs from what was traced") from error
