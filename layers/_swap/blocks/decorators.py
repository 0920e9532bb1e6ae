"""Copies a decorated method around another function, so that the decorators go on working."""

from types import CellType, CodeType, FunctionType
from typing import Any

from fusezoo.layers._swap.errors import unknown_block


def layers_of(method: Any) -> list[FunctionType]:
    """The decorators' wrappers from the outside in, and last the function that they wrap."""
    if not isinstance(method, FunctionType):
        raise unknown_block("its forward is not a Python function")
    if not hasattr(method, "__wrapped__"):
        return [method]
    if not any(_holds(cell, method.__wrapped__) for cell in method.__closure__ or ()):
        raise unknown_block(f"its forward is wrapped in {method.__code__.co_name}")
    return [method, *layers_of(method.__wrapped__)]


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False


def copy_of(
    function: FunctionType,
    *,
    code: CodeType | None = None,
    names: dict[str, Any] | None = None,
    cells: tuple[CellType, ...] | None = None,
) -> FunctionType:
    """The function with other code, globals or closure."""
    copy = FunctionType(
        code or function.__code__,
        function.__globals__ if names is None else names,
        function.__name__,
        function.__defaults__,
        cells or function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def rewrap(method: Any, function: FunctionType) -> FunctionType:
    """`method`, with `function` in place of the innermost one. The original is not changed."""
    *wrappers, inner = layers_of(method)
    for wrapper in reversed(wrappers):
        closure = wrapper.__closure__ or ()
        cells = tuple(CellType(function) if _holds(cell, inner) else cell for cell in closure)
        inner, function = wrapper, copy_of(wrapper, cells=cells)
    return function
