"""Writes a block's new forward from its steps."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._swap.blocks.decorators import layers_of, rewrap
from fusezoo.layers._swap.blocks.joins import takes_kernels
from fusezoo.layers._swap.blocks.steps import Step, Trace
from fusezoo.layers._swap.errors import unknown_block
from fusezoo.layers._swap.fusion import Fusion, Method
from fusezoo.layers._swap.source import Code


@dataclass(frozen=True)
class Block(Fusion):
    program: Code
    assumptions: Code

    kind = "block"
    is_body = True

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Method]:
        hold = self.assumptions.function()
        run = rewrap(stock.forward, function_of(self.program, layers_of(stock.forward)[-1]))

        def fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if as_in_forward(hold(module), module, "assumptions"):
                return run(module, *args, **kwargs)
            return forward(module, *args, **kwargs)

        return {"forward": fused}


def function_of(program: Code, own: FunctionType) -> FunctionType:
    function: FunctionType = program.function()
    function.__defaults__, function.__kwdefaults__ = own.__defaults__, own.__kwdefaults__
    return function


def entry_conditions(trace: Trace) -> list[str]:
    """What a call's arguments must be for the steps to hold, and to have kernels."""
    first = trace.function.__code__.co_varnames[1]
    tests = [
        f"{name} is {'' if is_none else 'not '}None" for name, is_none in trace.is_none.items()
    ]
    return [*tests, f"{trace.source.name(takes_kernels)}({first})"]


def write(trace: Trace, paths: list[list[Step]], own: FunctionType, conditions: list[str]) -> Code:
    """A function that runs one of `paths`, or leaves a call to `own` if a condition fails."""
    parameters = [
        parameter.replace(default=parameter.empty, annotation=parameter.empty)
        for parameter in inspect.signature(trace.function, follow_wrapped=False).parameters.values()
    ]
    lines = []
    if conditions:
        arguments = (f"{p}={p}" if p.kind is p.KEYWORD_ONLY else str(p) for p in parameters)
        lines.append(f"if not ({' and '.join(conditions)}):")
        lines.append(f"    return {trace.source.name(own)}({', '.join(arguments)})")
    lines += _lines(paths)
    text = f"def forward{inspect.Signature(parameters)}:\n" + "".join(f"    {s}\n" for s in lines)
    return trace.source.code(text)


def _lines(paths: list[list[Step]]) -> Iterator[str]:
    """Paths have their steps in common up to a branch."""
    for index, step in enumerate(paths[0]):
        if len({(path[index].targets, path[index].expression) for path in paths}) > 1:
            raise unknown_block("a branch on a dtype lies inside the steps of a kernel")
        if step.outcome is not None:
            yes, no = (
                [path[index + 1 :] for path in paths if path[index].outcome is outcome]
                for outcome in (True, False)
            )
            yield f"if {step.expression}:"
            yield from (f"    {line}" for line in _lines(yes))
            yield from _lines(no)
            return
        if not step.targets:
            yield f"return {step.expression}"
            return
        yield f"{', '.join(step.targets)}{',' * step.unpacks} = {step.expression}"
        # Without gradients, nothing else would free a tensor before the block returns.
        live = {name for path in paths for later in path[index + 1 :] for name in later.reads}
        finished = sorted(
            name for name in {*step.targets, *step.reads} - live if name[2:].isdigit()
        )
        if finished:
            yield f"del {', '.join(finished)}"
