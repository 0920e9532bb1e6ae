"""What tracing a forward gives: lists of Python statements that do the same."""

import re
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fusezoo.layers._swap.source import Source

_VARIABLE = re.compile(r"\b_v\d+\b")


@dataclass(frozen=True)
class Step:
    """The statement `targets = template.format(*operands)`."""

    targets: tuple[str, ...]
    template: str
    operands: tuple[str, ...]
    # For a call of what was known while tracing: the callable, and its name if the block holds it.
    callee: Any = None
    child: str | None = None
    unpacks: bool = False
    # For a branch that is taken anew at each call: the truth of its expression on this path.
    outcome: bool | None = None

    @property
    def expression(self) -> str:
        return self.template.format(*self.operands)

    @property
    def reads(self) -> list[str]:
        return _VARIABLE.findall(self.expression)


@dataclass
class Trace:
    block: nn.Module
    function: FunctionType
    source: Source
    # One for each way through its branches. A path's last step has no target, and is returned.
    paths: list[list[Step]] = field(default_factory=list)
    # For each argument on which the forward branches, whether it was traced as None.
    is_none: dict[str, bool] = field(default_factory=dict)
    training: bool | None = None  # the mode that was traced, if the forward branches on it
    tensors: dict[str, Tensor] = field(default_factory=dict)  # those of the block that it reads
    probed: set[str] = field(default_factory=set)  # functions that it holds, and a probe has run


def is_applied(step: Step) -> bool:
    """Whether the step calls a known callable on one argument."""
    return step.callee is not None and step.template == "{}({})"


def call_step(source: Source, targets: tuple[str, ...], function: Any, *operands: Any) -> Step:
    slots = ", ".join(["{}"] * len(operands))
    return Step(targets, f"{source.name(function)}({slots})", tuple(map(str, operands)))
