"""Reads what a block's forward does with its children and arithmetic, by running it on symbols.

The trace is a list of Python statements that does the same. It reads children and settings anew at
each call. What had to be settled to get it (a branch on a setting, the block's own methods) becomes
an assumption. A branch on dtypes is followed both ways, and anything else that statements could not
repeat ends the trace.
"""

import inspect
import operator
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fusezoo.layers._swap.blocks.bytecode import compared_with_none, require_traceable
from fusezoo.layers._swap.blocks.decorators import copy_of
from fusezoo.layers._swap.blocks.steps import Step, Trace
from fusezoo.layers._swap.blocks.symbols import UNKNOWN, Keywords, Symbol
from fusezoo.layers._swap.errors import UnsuitableError, unknown_block
from fusezoo.layers._swap.retype import stock_of
from fusezoo.layers._swap.source import Source, is_constant

# The functions of these modules only compute, so a probe may call them.
_PURE = {"math", "torch", "torch.functional", "torch.nn.functional", "torch._C._nn"}
_MOST_PATHS = 8


def trace(block: nn.Module, function: FunctionType) -> Trace:
    """`function` is the block's forward, less its decorators."""
    found = Trace(block, function, Source((function.__code__.co_varnames or ("self",))[0]))
    untried: list[list[bool]] = [[]]
    try:
        while untried:
            if len(found.paths) == _MOST_PATHS:
                raise TypeError("it has too many branches on dtypes")
            chosen = untried.pop()
            found.paths.append(Tracer(found, chosen).run())
            taken = [step.outcome for step in found.paths[-1] if step.outcome is not None]
            untried += [[*taken[:index], True] for index in range(len(chosen), len(taken))]
    except UnsuitableError:
        raise
    except NameError as error:
        raise unknown_block(f"its forward also uses {error.name}") from error
    except Exception as error:
        raise unknown_block(str(error)) from error
    return found


class Tracer:
    """Follows one path: at branches that are left to the call, the `chosen` ways and then False."""

    def __init__(self, trace: Trace, chosen: list[bool]) -> None:
        self.trace, self.block, self.source = trace, trace.block, trace.source
        self.chosen = iter(chosen)
        self.steps: list[Step] = []
        self.self = Symbol(self, self.source.root, self.block)
        self.variables = 0
        self.maybe_none: set[str] = set()  # attribute names
        # Variables of which only the type and the dtype may be asked, with the reason.
        self.sealed: dict[str, str] = {}
        self.dtypes: set[str] = set()  # variables that hold a dtype
        self.conditions: set[str] = set()  # and those on which a branch is followed both ways

    def run(self) -> list[Step]:
        function = self.trace.function
        code = function.__code__
        tested, _ = compared_with_none(code)
        if code.co_flags & inspect.CO_VARARGS or "keys" in code.co_names:
            raise unknown_block("its forward takes *args, or looks into its keywords")
        inputs: list[Any] = [self.self]
        _, *parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        for parameter in parameters:
            name = parameter.name
            if name in tested:
                self.trace.is_none[name] = parameter.default is None
            symbol = (Keywords if parameter.kind is parameter.VAR_KEYWORD else Symbol)(self, name)
            inputs.append(None if self.trace.is_none.get(name) else symbol)
        # With every parameter positional, `**kwargs` can be a symbol like the others.
        flags = code.co_flags & ~inspect.CO_VARKEYWORDS
        code = code.replace(co_argcount=len(inputs), co_kwonlyargcount=0, co_flags=flags)
        result = copy_of(self._sandboxed(function), code=code)(*inputs)
        return [*self.steps, Step((), "{}", (self.text(result, mutable=True),))]

    def _sandboxed(self, function: FunctionType) -> FunctionType:
        """A copy whose globals are symbols, and whose only builtin is `isinstance`."""
        code = function.__code__
        require_traceable(code)
        self.maybe_none |= compared_with_none(code)[1]
        names: dict[str, Any] = {"__builtins__": {"isinstance": self._isinstance}}
        for name in code.co_names:
            if name in function.__globals__:
                text = self.source.global_of(function, name)
                names[name] = Symbol(self, text, function.__globals__[name])
        return copy_of(function, names=names)

    def text(self, value: Any, *, mutable: bool = False) -> str:
        """A list or a dict is rebuilt at each use, so it must not reach code that could keep it."""
        text = partial(self.text, mutable=mutable)
        if isinstance(value, Symbol):
            if value.symbol_text in self.sealed:
                raise TypeError(self.sealed[value.symbol_text])
            return value.symbol_text
        if type(value) is int:
            return repr(value) if value >= 0 else f"({value})"
        if is_constant(value) or value is ...:
            return self.source.name(value)
        if isinstance(value, slice):
            return f"slice({text(value.start)}, {text(value.stop)}, {text(value.step)})"
        if type(value) is tuple:
            return f"({''.join(f'{text(item)}, ' for item in value)})"
        if type(value) is list and mutable:
            return f"[{', '.join(map(text, value))}]"
        if type(value) is dict and mutable:
            return f"{{{', '.join(f'{text(key)}: {text(item)}' for key, item in value.items())}}}"
        raise TypeError(f"it passes on a {type(value).__name__}")

    def _variable(self) -> Symbol:
        self.variables += 1
        return Symbol(self, f"_v{self.variables}")

    def record(self, template: str, *operands: Any, mutable: bool = False, **about: Any) -> Symbol:
        texts = tuple(self.text(operand, mutable=mutable) for operand in operands)
        return self._append(template, *texts, **about)

    def _append(self, template: str, *texts: str, **about: Any) -> Symbol:
        result = self._variable()
        self.steps.append(Step((result.symbol_text,), template, texts, **about))
        return result

    def _seal(self, text: str, reason: str) -> Symbol:
        result = self._append("{}", text)
        self.sealed[result.symbol_text] = reason
        return result

    def _isinstance(self, value: Any, cls: Any) -> Symbol:
        if not (isinstance(value, Symbol) and value.symbol_text in self.sealed):
            raise TypeError("it branches on the type of a value")
        result = self._append("isinstance({}, {})", value.symbol_text, self.text(cls))
        self.conditions.add(result.symbol_text)
        return result

    def unpack(self, sequence: Symbol, count: int) -> list[Symbol]:
        items = [self._variable() for _ in range(count)]
        targets = tuple(item.symbol_text for item in items)
        self.steps.append(Step(targets, "{}", (self.text(sequence),), unpacks=True))
        return items

    def operate(self, function: Any, template: str, *operands: Any) -> Symbol:
        values = [item.symbol_value if isinstance(item, Symbol) else item for item in operands]
        if not all(map(is_constant, values)):
            result = self.record(template, *operands)
            is_comparison = function in (operator.eq, operator.ne)
            if is_comparison and not self.dtypes.isdisjoint(self.steps[-1].operands):
                self.conditions.add(result.symbol_text)
            return result
        return Symbol(self, f"({template.format(*map(self.text, operands))})", function(*values))

    def branch(self, condition: Symbol) -> bool:
        if condition.symbol_text in self.conditions:
            outcome = next(self.chosen, False)
            self.steps.append(Step((), "{}", (condition.symbol_text,), outcome=outcome))
            return outcome
        if condition.symbol_value is UNKNOWN:
            raise TypeError("it branches on an argument or a tensor")
        outcome = bool(condition.symbol_value)
        if condition.symbol_text == f"{self.source.root}.training":
            self.trace.training = outcome
        self.source.assume(f"{'' if outcome else 'not '}{condition.symbol_text}")
        return outcome

    def attribute(self, owner: Symbol, name: str) -> Any:
        known, text = owner.symbol_value, f"{owner.symbol_text}.{name}"
        if known is UNKNOWN:
            if name in self.maybe_none:
                raise TypeError(f"it branches on the {name} of a value that it computes")
            if name != "dtype":
                return self.record(f"{{}}.{name}", owner)
            dtype = self._append("{}.dtype", owner.symbol_text)
            self.dtypes.add(dtype.symbol_text)
            return dtype
        if isinstance(known, nn.Module) and name not in vars(known):
            member = inspect.getattr_static(type(known), name, None)
            if isinstance(member, property):
                if owner is self.self or name in self.maybe_none:
                    raise TypeError(f"it reads the property {name}")
                return self._seal(text, f"it reads the property {name}")
            if owner is self.self and inspect.isfunction(member):
                return self._method(name, member)
        value = getattr(known, name)
        if name in self.maybe_none:
            self.source.assume(f"{text} is {'None' if value is None else 'not None'}")
            if value is None:
                return None
        if isinstance(value, Tensor):
            if owner is not self.self:  # a probe could not keep the forward from changing it
                return self._seal(text, f"it reads the tensor {name} of another object")
            self.trace.tensors[name] = value
            return self.record("{}", Symbol(self, text))
        return Symbol(self, text, value)

    def _method(self, name: str, function: FunctionType) -> Any:
        """The block's own methods are traced as part of its forward."""
        code, root = function.__code__, self.source.root
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if (
            code.co_flags & inspect.CO_VARKEYWORDS
            or compared_with_none(code)[0]
            or not is_constant(defaults)
            or function is not getattr(stock_of(self.block), name, None)
        ):
            raise TypeError(f"its method {name} cannot be followed")
        self.source.assume(f"{name!r} not in {root}.__dict__")
        self.source.assume_function(f"type({root}).{name}", function)
        return partial(self._sandboxed(function), self.self)

    def call(self, function: Symbol, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        callee = function.symbol_value
        owner, _, name = function.symbol_text.rpartition(".")
        child = name if owner == self.source.root else None
        module = getattr(callee, "__module__", None) if inspect.isroutine(callee) else None
        is_pure = module in _PURE or str(module).startswith(f"{__package__}.")
        if not (callee is UNKNOWN or child or is_pure):
            raise TypeError(f"it also calls {name}")
        slots = ["{}"] * len(args) + ["**{}" if key == "**" else f"{key}={{}}" for key in kwargs]
        return self.record(
            f"{{}}({', '.join(slots)})",
            function,
            *args,
            *kwargs.values(),
            mutable=is_pure and not child,
            callee=None if callee is UNKNOWN else callee,
            child=child,
        )
