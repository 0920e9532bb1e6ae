"""Finds `activation(gate) * up` among a block's steps, and puts calls of `gating` in its place."""

import operator
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fusezoo.layers._swap.blocks import gating, joins
from fusezoo.layers._swap.blocks.activations import (
    Activation,
    activation_of_code,
    activation_of_module,
    is_function,
)
from fusezoo.layers._swap.blocks.steps import Step, Trace, call_step, is_applied
from fusezoo.layers._swap.source import Code, Source, is_constant
from fusezoo.layers.dropout import FusedDropout
from fusezoo.ops.reference.gates import GELU, GELU_TANH, SILU

_NAMES = {SILU: "swiglu", GELU: "geglu", GELU_TANH: "geglu (tanh form)"}
_LONGEST_ACTIVATION = 12
_LOOKS_ONLY = {"{}", "{}.dtype", "{} == {}", "{} != {}", "isinstance({}, {})"}
_IN_TWO = re.compile(r"\{\}\(.*, (dim=)?\{\}\)")


@dataclass(frozen=True)
class Gate:
    description: str
    absorbed: tuple[str, ...]  # children whose work the kernel takes over
    linear: str | None  # the child that takes the product


@dataclass(frozen=True)
class _Activated:
    """Steps `start` to `end`, both included, amount to `callee(gate)`."""

    start: int
    end: int
    callee: str
    activation: Activation
    gate: str


def rewrite_gates(trace: Trace, steps: list[Step]) -> tuple[list[Step], list[Gate]]:
    finder = _Finder(trace, steps)
    gates = [gate for index in range(len(steps)) if (gate := finder.gate_at(index))]
    return [new for i, old in enumerate(steps) for new in finder.new.get(i, [old])], gates


class _Finder:
    def __init__(self, trace: Trace, steps: list[Step]) -> None:
        self.trace, self.source, self.steps = trace, trace.source, steps
        code = trace.function.__code__
        self.arguments = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        self.uses = Counter(variable for step in steps for variable in step.reads)
        self.origins = {name: index for index, step in enumerate(steps) for name in step.targets}
        self.new: dict[int, list[Step]] = {}

    def gate_at(self, index: int) -> Gate | None:
        product = self.steps[index]
        times = self._multiplication(product)
        if times is None or index in self.new:
            return None
        factors = product.operands[-2:]
        for factor, up in (factors, factors[::-1])[: 1 if times is operator.imul else 2]:
            found = self._activated(factor, index) if self._is_value(up) else None
            if found is not None:
                break
        else:
            return None
        last = self.steps[found.end]
        self.new |= {place: [] for place in range(found.start, found.end)}
        operands = found.callee, self.source.name(found.activation), found.gate
        self.new[found.end] = [call_step(self.source, last.targets, gating.activate, *operands)]
        terms = self.source.name(times), *factors, self._joint(found, up)
        self.new[index] = [call_step(self.source, product.targets, gating.multiply, *terms)]
        *dropouts, linear = self._hand_on(index) or [None]
        if linear is None:
            self.new[index] += [
                call_step(self.source, product.targets, gating.computed, *product.targets)
            ]
        absorbed = [last.child] if isinstance(last.callee, nn.Module) else []
        paths = tuple(filter(None, (*absorbed, *dropouts)))
        return Gate(_NAMES[found.activation.kind], paths, linear)

    def _multiplication(self, step: Step) -> Any:
        if step.template == "{} * {}" or (
            step.callee is torch.mul and step.template == "{}({}, {})"
        ):
            return operator.mul
        return operator.imul if step.callee is operator.imul else None

    def _is_value(self, operand: str) -> bool:
        """Whether it is known only at the call."""
        return operand in self.origins or operand in self.arguments

    def _activated(self, factor: str, product: int) -> _Activated | None:
        end = self.origins.get(factor)
        if end is None or self.uses[factor] != 1:
            return None
        # The gate is read later than it was, so nothing in between may be able to change it.
        for step in self.steps[end + 1 : product]:
            if not (
                step.template == "{}[{}]" or (is_applied(step) and joins.has_linear(step.callee))
            ):
                return None
        last = self.steps[end]
        if isinstance(last.callee, nn.Module):
            is_free = is_applied(last) and end not in self.new and self._is_value(last.operands[1])
            activation = activation_of_module(last.callee) if is_free else None
            if activation is None:
                return None
            return _Activated(end, end, last.operands[0], activation, last.operands[1])
        return next(self._functions_ending_at(end), None)

    def _functions_ending_at(self, end: int) -> Iterator[_Activated]:
        """Runs of steps that are a function of one value, and on a probe an activation."""
        settings: dict[str, Any] = {}
        for start in range(end, max(end - _LONGEST_ACTIVATION, -1), -1):
            first, run = self.steps[start], self.steps[start : end + 1]
            is_in_place = first.callee is not None and not first.template.startswith("{}(")
            if start in self.new or len(first.targets) != 1 or first.unpacks or is_in_place:
                return
            for operand in (text for text in first.operands if not self._is_value(text)):
                value = settings[operand] = self._value_of(operand)
                if not (is_constant(value) or is_function(value)):
                    return
            inner = [step.targets[0] for step in run]
            reads = Counter(operand for step in run for operand in step.operands)
            inputs = [name for name in reads if name not in settings and name not in inner]
            if len(inputs) != 1 or any(reads[name] != self.uses[name] for name in inner[:-1]):
                continue
            if found := activation_of_code(_as_function(run, inputs[0], settings)):
                for operand, value in settings.items():
                    self.source.assume_same(operand, value)
                self.trace.probed |= {step.child for step in run if step.child}
                yield _Activated(start, end, self.source.name(found[0]), found[1], inputs[0])

    def _value_of(self, operand: str) -> Any:
        """Of a setting or a global. Anything else, such as a tuple of values, gives an object."""
        read = self.source.code(f"def read({self.source.root}):\n    return {operand}\n")
        try:
            return read.function()(self.trace.block)
        except NameError:
            return object()

    def _joint(self, found: _Activated, up: str) -> str | None:
        """The value that was cut along its last dimension, into the gate and then up."""
        run = self.steps[found.start : found.end + 1]
        is_read_elsewhere = self.uses[found.gate] > sum(s.reads.count(found.gate) for s in run)
        parts, other = self._picked_from(found.gate, 0), self._picked_from(up, 1)
        if is_read_elsewhere or self.uses[up] != 1 or parts is None or parts != other:
            return None
        cut = self._origin(parts)
        if not (cut and _IN_TWO.fullmatch(cut.template) and cut.operands[-1] == "(-1)"):
            return None
        if cut.callee is torch.chunk or cut.callee is torch.split:
            return cut.operands[1] if len(cut.operands) == 4 else None
        method = self._origin(cut.operands[0])
        is_cut = method and method.template in ("{}.chunk", "{}.split") and len(cut.operands) == 3
        return method.operands[0] if method and is_cut else None

    def _origin(self, variable: str) -> Step | None:
        return self.steps[self.origins[variable]] if variable in self.origins else None

    def _picked_from(self, variable: str, place: int) -> str | None:
        step = self._origin(variable)
        if step is None:
            return None
        if step.unpacks:
            return step.operands[0] if step.targets.index(variable) == place else None
        is_item = step.template == "{}[{}]" and step.operands[1] == str(place)
        return step.operands[0] if is_item else None

    def _hand_on(self, product: int) -> list[Any] | None:
        """Leaves the product pending through dropouts and casts, if a linear layer then takes it.

        Gives the names of those children.
        """
        (variable,) = self.steps[product].targets
        new: dict[int, list[Step]] = {}
        children: list[str | None] = []
        for index, step in enumerate(self.steps[product + 1 :], product + 1):
            reads = variable in step.reads
            if step.template == "{}.dtype" or (step.template in _LOOKS_ONLY and not reads):
                continue
            later = (s for s in self.steps[index + 1 :] if variable in s.reads)
            if not reads or next(later, None):
                return None
            is_child = is_applied(step) and step.child and step.operands[1] == variable
            if is_child and joins.has_linear(step.callee):
                project = call_step(self.source, step.targets, gating.project, *step.operands)
                self.new |= new | {index: [project]}
                return [*children, step.child]
            if is_child and type(step.callee) is FusedDropout:
                new[index] = [call_step(self.source, step.targets, gating.drop, *step.operands)]
                children.append(step.child)
            elif not (step.template == "{}.to" or self._is_cast(step, variable)):
                return None
            (variable,) = step.targets
        return None

    def _is_cast(self, step: Step, method: str) -> bool:
        origin = self._origin(method)
        is_call = step.template == "{}({})" and step.operands[0] == method
        return is_call and origin is not None and origin.template == "{}.to"


def _as_function(run: list[Step], input: str, settings: dict[str, Any]) -> Code:
    """The same text for the same steps, wherever they stand."""
    source = Source("input")
    names = {text: source.name(value) for text, value in settings.items()} | {input: "input"}
    names |= {step.targets[0]: f"_v{index}" for index, step in enumerate(run)}
    lines = ["def activation(input):"]
    for step in run:
        expression = step.template.format(*(names[operand] for operand in step.operands))
        lines.append(f"    {names[step.targets[0]]} = {expression}")
    return source.code("\n".join([*lines, f"    return _v{len(run) - 1}\n"]))
