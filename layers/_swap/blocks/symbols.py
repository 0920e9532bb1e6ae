"""The values on which a forward is traced. They hand whatever is done to them to the tracer."""

import dis
import operator
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from fusezoo.layers._swap.blocks.tracer import Tracer

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "pow": "**"}
_ARITHMETIC |= {"matmul": "@", "mod": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Stands for the value of whatever is known only at the call.
UNKNOWN: Any = object()


class Symbol:
    """An expression of the new forward. Any attribute but these three is the traced value's."""

    __slots__ = ("symbol_text", "symbol_tracer", "symbol_value")
    symbol_text: str
    symbol_tracer: "Tracer"
    symbol_value: Any

    def __init__(self, tracer: "Tracer", text: str, value: Any = UNKNOWN) -> None:
        for name, content in zip(Symbol.__slots__, (text, tracer, value), strict=True):
            object.__setattr__(self, name, content)

    def __getattr__(self, name: str) -> Any:
        return self.symbol_tracer.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise TypeError(f"it sets the attribute {name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.symbol_tracer.call(self, args, kwargs)

    def __getitem__(self, index: Any) -> Any:
        return self.symbol_tracer.operate(operator.getitem, "{}[{}]", self, index)

    def __neg__(self) -> Any:
        return self.symbol_tracer.operate(operator.neg, "-{}", self)

    def __bool__(self) -> bool:
        return self.symbol_tracer.branch(self)

    def __iter__(self) -> Iterator["Symbol"]:
        """Only `a, b = symbol`, for only there does the code say how many items there are."""
        caller = sys._getframe(1)
        now = next(i for i in dis.get_instructions(caller.f_code) if i.offset == caller.f_lasti)
        if now.opname != "UNPACK_SEQUENCE":
            raise TypeError("it loops over a value, or spreads it")
        return iter(self.symbol_tracer.unpack(self, now.argval))

    def __repr__(self) -> NoReturn:
        raise TypeError("it formats a value")

    __hash__ = None  # type: ignore[assignment]


class Keywords(Symbol):
    """The forward's `**kwargs`, which a call spreads as one keyword, `**`."""

    __slots__ = ()

    def keys(self) -> list[str]:
        return ["**"]

    def __getitem__(self, index: Any) -> Any:
        return self if index == "**" else super().__getitem__(index)


def _define(method: str, function: Any, template: str, reflected: bool = False) -> None:
    def apply(self: Symbol, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        return self.symbol_tracer.operate(function, template, *operands)

    setattr(Symbol, method, apply)


def _define_in_place(name: str) -> None:
    def apply(self: Symbol, other: Any) -> Any:
        tracer, function = self.symbol_tracer, getattr(operator, name)
        template = tracer.source.name(function) + "({}, {})"
        return tracer.record(template, self, other, callee=function)

    setattr(Symbol, f"__{name}__", apply)


for _name, _sign in (_ARITHMETIC | _COMPARISONS).items():
    _define(f"__{_name}__", getattr(operator, _name), f"{{}} {_sign} {{}}")
    if _name in _ARITHMETIC:
        _define(f"__r{_name}__", getattr(operator, _name), f"{{}} {_sign} {{}}", reflected=True)
        _define_in_place(f"i{_name}")
