"""The runs of steps that have a kernel.

A pattern takes only steps that follow one another, and whose results nothing else reads, so the
order of everything that the forward does stays the same.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from fusezoo.layers._swap.blocks import joins
from fusezoo.layers._swap.blocks.attention import match_ending, open_up
from fusezoo.layers._swap.blocks.steps import Step, Trace, call_step, is_applied
from fusezoo.layers._swap.fusion import Match
from fusezoo.layers.dropout import FusedDropout


@dataclass(frozen=True)
class Join:
    """`steps` take the place of the next `length` traced ones."""

    length: int
    steps: list[Step]
    description: str = ""
    absorbed: tuple[str, ...] = ()  # paths of the modules whose work the kernel takes over
    linear: str | None = None  # and of the one whose bias it adds
    children: dict[str, Match] = field(default_factory=dict)


class _Rewriter:
    def __init__(self, trace: Trace, steps: list[Step]) -> None:
        self.source = trace.source
        self.uses = Counter(variable for step in steps for variable in step.reads)

    def feeds(self, step: Step, following: Step) -> bool:
        """Whether `following` is applied to the result of `step`, which nothing else reads."""
        is_only_use = is_applied(following) and self.uses[following.operands[1]] == 1
        return is_only_use and step.targets == following.operands[1:]

    def call(self, targets: tuple[str, ...], function: Any, *operands: Any) -> Step:
        return call_step(self.source, targets, function, *operands)

    def linear_gelu(self, steps: list[Step]) -> Join | None:
        linear, gelu = steps[:2]
        if not (is_applied(linear) and linear.child and self.feeds(linear, gelu)):
            return None
        has_bias = joins.is_linear(linear.callee) and linear.callee.bias is not None
        if not (has_bias and joins.is_gelu(gelu.callee)):
            return None
        operands = linear.operands[0], gelu.operands[0], linear.operands[1]
        step = self.call(gelu.targets, joins.linear_gelu, *operands)
        return Join(2, [step], "bias + gelu", (gelu.child,) if gelu.child else (), linear.child)

    def add_norm(
        self, steps: list[Step], term: str, dropout: Any, *operands: str | None
    ) -> Step | None:
        """For a sum of `term` and the norm after it. `operands`: linear, dropout, input."""
        if len(steps) < 3 or steps[0].template != "{} + {}" or self.uses[term] != 1:
            return None
        total, norm = steps[:2]
        if not (term in total.operands and is_applied(norm) and norm.operands[1:] == total.targets):
            return None
        if not (norm.child and joins.can_join_norm(dropout, norm.callee)):
            return None
        order = 1 if total.operands[0] == term else -1
        *layers, input = operands
        rest = total.operands[::order][1], order, self.uses[total.targets[0]] > 1
        targets = (*norm.targets, *total.targets)
        step = self.call(targets, joins.add_norm, *layers, norm.operands[0], input, *rest)
        return replace(step, unpacks=True)

    def residual_norm(self, steps: list[Step]) -> Join | None:
        """`norm(dropout(linear(x)) + residual)`, with or without the linear layer."""
        first = steps[0]
        if not (is_applied(first) and first.child):
            return None
        start = int(self.feeds(first, steps[1]) and joins.has_linear(first.callee))
        dropout = steps[start]
        operands = first.operands[0] if start else None, dropout.operands[0], first.operands[1]
        step = self.add_norm(steps[start + 1 :], dropout.targets[0], dropout.callee, *operands)
        if step is None or dropout.child is None:
            return None
        absorbed = (dropout.child, str(steps[start + 2].child))
        description = "bias + " * start + "dropout + residual + norm"
        return Join(start + 3, [step], description, absorbed, first.child if start else None)

    def child_residual_norm(self, steps: list[Step]) -> Join | None:
        """The same, where the linear layer and the dropout are the ending of a child."""
        call, pick = steps[:2]
        found = match_ending(call.callee) if call.child else None
        if found is None:
            return None
        ending, match = found
        term, length = call.targets[0], 1
        if ending.position is not None:
            if self.uses[term] != 1 or pick.operands[0] != term:
                return None
            if pick.unpacks and ending.position < len(pick.targets):
                term, length = pick.targets[ending.position], 2
            elif pick.expression == f"{term}[{ending.position}]":
                term, length = pick.targets[0], 2
            else:
                return None
        parts = tuple(f"{call.targets[0]}_{part}" for part in ("call", "linear", "dropout"))
        dropout = getattr(call.callee, ending.second, None)
        step = self.add_norm(steps[length:], term, dropout, *parts[1:], term)
        if step is None:
            return None
        key = (ending.first, ending.second, ending.position)
        opening = replace(self.call(parts, open_up, call.operands[0], key), unpacks=True)
        opened = replace(call, operands=(parts[0], *call.operands[1:]))
        return Join(
            length + 2,
            [opening, opened, *steps[1:length], step],
            "bias + dropout + residual + norm",
            (str(call.child), f"{call.child}.{ending.second}", str(steps[length + 1].child)),
            f"{call.child}.{ending.first}",
            {str(call.child): match},
        )

    def residual_rms_norm(self, steps: list[Step]) -> Join | None:
        """`rms_norm(x + residual)`, with or without a dropout on `x`."""
        first = steps[0]
        drops = is_applied(first) and first.child is not None and type(first.callee) is FusedDropout
        if len(steps) < 3 + drops:
            return None
        total, norm = steps[drops : drops + 2]
        if not (total.template == "{} + {}" and is_applied(norm) and norm.child):
            return None
        if norm.operands[1:] != total.targets or not joins.is_rms_norm(norm.callee):
            return None
        dropout, order, (input, residual) = None, 1, total.operands
        if drops:
            if first.targets[0] not in total.operands or self.uses[first.targets[0]] != 1:
                return None
            order = 1 if total.operands[0] == first.targets[0] else -1
            (dropout, input), residual = first.operands, total.operands[::order][1]
        operands = dropout, norm.operands[0], input, residual, order
        step = self.call((*norm.targets, *total.targets), joins.add_rms_norm, *operands)
        absorbed = (*[str(first.child)] * drops, norm.child)
        description = "dropout + " * drops + "residual + rms_norm"
        return Join(2 + drops, [replace(step, unpacks=True)], description, absorbed)


_PATTERNS: list[Callable[[_Rewriter, list[Step]], Join | None]] = [
    _Rewriter.residual_norm,
    _Rewriter.child_residual_norm,
    _Rewriter.linear_gelu,
    _Rewriter.residual_rms_norm,
]


def rewrite(trace: Trace, steps: list[Step]) -> Iterator[Join]:
    """Joins that cover a path from start to end. A step with no kernel stands for itself."""
    rewriter = _Rewriter(trace, steps)
    while steps:
        found = (pattern(rewriter, steps) for pattern in _PATTERNS if len(steps) > 1)
        join = next(filter(None, found), Join(1, steps[:1]))
        yield join
        steps = steps[join.length :]
