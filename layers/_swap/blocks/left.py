"""Which modules look like blocks, and why one that was traced has nothing to join.

Names and looks never decide what is joined, only what is tried and what the report lists.
"""

import inspect
import operator
import re
from itertools import pairwise
from typing import Any

from torch import nn

from fusezoo.layers._swap.blocks import joins
from fusezoo.layers._swap.blocks.activations import activation_of_module
from fusezoo.layers._swap.blocks.bytecode import multiplies
from fusezoo.layers._swap.blocks.joins import has_linear
from fusezoo.layers._swap.blocks.steps import Step, Trace, is_applied
from fusezoo.layers._swap.errors import unknown_block
from fusezoo.layers._swap.leaves import Norm
from fusezoo.layers._swap.retype import fusions_of, stock_of

_ACTIVATION = re.compile("gelu|silu|swish|swiglu|geglu", re.IGNORECASE)
_NORM = re.compile("(layer_?|rms)norm", re.IGNORECASE)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_IN_ANOTHER_WAY = str(unknown_block("it calls its child modules in another way than the kernels"))


def _name(callee: Any) -> str:
    return str(getattr(callee, "__name__", type(callee).__name__))


def _is_activation(callee: Any) -> bool:
    is_named = _ACTIVATION.search(_name(callee)) is not None and not has_linear(callee)
    return is_named or joins.is_gelu(callee)


def _is_norm(callee: Any) -> bool:
    return (
        isinstance(callee, nn.LayerNorm | nn.RMSNorm)
        or _NORM.search(_name(callee)) is not None
        or any(isinstance(fusion, Norm) for fusion in fusions_of(callee))
    )


def looks_like_block(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential):
        return any(_is_projection(a) and joins.is_gelu(b) for a, b in pairwise(module))
    if isinstance(module, _CONTAINERS) or not any(map(has_linear, module.children())):
        return False
    return _has_activation(module) or _has_norm_and_branch(module)


def _is_projection(module: nn.Module) -> bool:
    return has_linear(module) and not any(map(_is_activation, module.modules()))


def _activations_named(module: nn.Module) -> dict[str, Any]:
    """Those that its `forward` names, each with the global of that name, if there is one."""
    function = inspect.unwrap(stock_of(module).forward)
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    scope = getattr(function, "__globals__", {})
    return {name: scope.get(name) for name in ("gelu", "silu") if name in names}


def _has_activation(module: nn.Module) -> bool:
    named = (not isinstance(value, nn.Module) for value in _activations_named(module).values())
    held = (*module.children(), *filter(inspect.isroutine, vars(module).values()))
    return any(named) or any(map(_is_activation, held))


def may_have_gate(module: nn.Module) -> bool:
    """Whatever its parts are called: its forward multiplies."""
    function = inspect.unwrap(stock_of(module).forward)
    return inspect.isfunction(function) and multiplies(function.__code__)


def why_untried(module: nn.Module) -> str | None:
    """For an MLP whose parts are not its children, so that it does not look like a block."""
    if any(map(has_linear, module.children())):
        shared = _activations_named(module)
        return f"its {next(iter(shared))} is a module that others share" if shared else None
    has_matrix = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    if has_matrix and _has_activation(module):
        return "it applies its weights itself, not through linear layers"
    return None


def _has_norm_and_branch(module: nn.Module) -> bool:
    """Not so a whole model, whose last norm stands beside a stack of blocks."""

    def is_branch(child: nn.Module) -> bool:
        return isinstance(child, nn.Dropout) or any(map(has_linear, child.children()))

    stacks = (part for part in module.modules() if isinstance(part, _CONTAINERS))
    return (
        any(map(_is_norm, module.children()))
        and any(map(is_branch, module.children()))
        and not any(_is_norm(part) for stack in stacks for part in stack.modules())
    )


def why_unjoined(trace: Trace) -> str | None:
    """None if the trace shows that there is nothing to join after all."""
    steps = trace.paths[0]
    origins = {target: step for step in steps for target in step.targets}
    calls = [step for step in steps if step.template.startswith("{}(") and step.operands[1:]]
    calls = [step for step in calls if step.callee is not None]
    for step in calls:
        origin = origins.get(step.operands[1])
        if origin and _is_activation(step.callee):
            return _why_not_activation(step, origin, steps)
        if origin and origin.template == "{} + {}" and _is_norm(step.callee):
            return _why_not_norm(step.callee, calls)
    # A module that starts with its only norm leaves its sum to the next one.
    sums = [step for step in steps if step.template == "{} + {}" or step.callee is operator.iadd]
    norms = [step for step in calls if _is_norm(step.callee)]
    terms = {operand for step in sums for operand in step.operands}
    if norms and all(norm.targets[0] in terms and norm.operands[1] in origins for norm in norms):
        return "its norms come before its residual sums, and the kernel's comes after"
    has_later_norm = any(_is_norm(step.callee) for step in calls[1:])
    return _IN_ANOTHER_WAY if (sums and has_later_norm) or not calls else None


def _why_not_activation(activation: Step, linear: Step, steps: list[Step]) -> str:
    if any(s.template == "{} * {}" and activation.targets[0] in s.operands for s in steps):
        callee = activation.callee
        if isinstance(callee, nn.Module) and not activation_of_module(callee):
            return f"its {_name(callee)} is not a plain SiLU or GELU, or works in place"
        return f"{_IN_ANOTHER_WAY}, which need the product right after the activation"
    if not joins.is_gelu(activation.callee):
        return f"its {_name(activation.callee)} runs no kernel"
    if not (is_applied(linear) and has_linear(linear.callee)):
        return _IN_ANOTHER_WAY
    if not joins.is_linear(linear.callee):
        return f"its {linear.child} is a {_name(linear.callee)}, not a plain linear layer"
    if linear.callee.bias is None:
        return f"its {linear.child} has no bias to join"
    return _IN_ANOTHER_WAY


def _why_not_norm(norm: Any, calls: list[Step]) -> str:
    if joins.is_rms_norm(norm):
        return f"{_IN_ANOTHER_WAY}, which need the norm right after the residual sum"
    if not isinstance(norm, nn.LayerNorm):
        return f"a residual sum is joined only with nn.LayerNorm or an RMS norm, not {_name(norm)}"
    children = [step.callee for step in calls if isinstance(step.callee, nn.Module)]
    dropouts = [m for child in children for m in child.modules() if isinstance(m, nn.Dropout)]
    if not dropouts:
        return "a residual sum is joined with its norm only after a dropout"
    if not any(joins.can_join_norm(dropout, norm) for dropout in dropouts):
        return "its dropout or its norm is not the plain torch layer"
    return f"{_IN_ANOTHER_WAY}, which need a dropout right before the residual sum"
