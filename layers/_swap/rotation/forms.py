"""The ways in which functions rotate their inputs, and the same on the kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusezoo.layers._swap.leaves import is_ordinary
from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops._core.private import past_function_modes
from fusezoo.ops.rotary import broadcasts, leading_order, rotate


@dataclass(frozen=True)
class Form:
    """What a function does with inputs and tables of certain ranks."""

    tables: str  # "cos, sin", "sin, cos", "complex", or "stacked" along a last dimension of 2
    places: tuple[int, ...]  # the dimensions of the input that those of a table stand for
    columns: str  # one for each "pair" or "feature", or "doubled": only the first half is read
    interleaved: bool
    backwards: bool
    partial: bool = False  # whether features past the tables' pass through
    cut: tuple[int, ...] = ()  # dimensions of a table that may be longer than the input's
    keeps_order: bool = False  # whether an output lies in memory as its input does, or in rows
    # The output's dtype, for those of an input and a table.
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype] = field(default_factory=dict)

    def angles(self, tables: tuple[Tensor, ...], input: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, with the input's rank."""
        if len(tables) == 2:
            cos, sin = tables if self.tables == "cos, sin" else tables[::-1]
        else:
            pairs = torch.view_as_real(tables[0]) if self.tables == "complex" else tables[0]
            cos, sin = pairs.unbind(-1)
        cos, sin = self._placed(cos, input), self._placed(sin, input)
        return cos, -sin if self.backwards else sin

    def _placed(self, table: Tensor, input: Tensor) -> Tensor:
        if self.columns == "doubled":
            table = table[..., : table.shape[-1] // 2]
        for dim in self.cut:
            if table.shape[dim] > input.shape[self.places[dim]]:
                table = table.narrow(dim, 0, input.shape[self.places[dim]])
        for dim in range(input.dim() - 1):
            if dim not in self.places:
                table = table.unsqueeze(dim)
        return table

    def run(self, inputs: tuple[Tensor, ...], tables: tuple[Tensor, ...]) -> list[Tensor] | None:
        """None for arguments unlike those that were probed."""
        first, table = inputs[0], tables[0]
        dtype = self.dtypes.get((first.dtype, table.dtype))
        if dtype is None or (self.tables == "stacked" and table.shape[-1] != 2):
            return None
        cos, sin = self.angles(tables, first)
        per_feature = self.columns == "feature"
        turned, width = cos.shape[-1] * (1 if per_feature else 2), first.shape[-1]
        if turned % 2 or not (0 < turned <= width) or (turned < width and not self.partial):
            return None
        if self.columns == "doubled" and table.shape[-1] % 2:
            return None
        for input in inputs:
            is_alike = input.dtype == first.dtype and input.shape[-1] == width
            if not (is_alike and broadcasts(cos.shape, input.shape) and input.stride(-1) == 1):
                return None
        outputs = []
        for input in inputs:
            order = leading_order(input) if self.keeps_order else list(range(input.dim() - 1))
            wide = (
                input if dtype == input.dtype else input.to(torch.promote_types(input.dtype, dtype))
            )
            output = rotate(wide, cos, sin, self.interleaved, per_feature, False, order)
            outputs.append(output if output.dtype == dtype else output.to(dtype))
        return outputs


@dataclass(frozen=True)
class Signature:
    """A function takes its inputs, then its tables, then options."""

    names: tuple[str, ...]
    defaults: tuple[Any, ...]  # None where there is none
    inputs: int
    tensors: int


# For the options' values, and the ranks of the inputs and the tables.
Forms = dict[tuple[Any, ...], Form]


def replacement(own: Callable[..., Any], signature: Signature, forms: Forms) -> Callable[..., Any]:
    names, defaults = signature.names, signature.defaults
    inputs, count = signature.inputs, signature.tensors

    def attempt(inputs: Any, tables: Any, options: tuple[Any, ...]) -> list[Tensor] | None:
        if not _are_plain(inputs, tables, options):
            return None
        form = forms.get((*options, inputs[0].dim(), tables[-1].dim()))
        return None if form is None else form.run(inputs, tables)

    def fused_rotation(*args: Any, **kwargs: Any) -> Any:
        given = len(args)
        values = args + defaults[given:]
        if kwargs:
            if not all(name in names[given:] for name in kwargs):
                return own(*args, **kwargs)
            values = tuple(kwargs.get(name, values[place]) for place, name in enumerate(names))
        tensors, options = values[:count], values[count:]
        if torch.compiler.is_compiling():
            outputs = attempt(tensors[:inputs], tensors[inputs:], options)
        else:
            # An attention's scope would be asked about every shape and dtype that is read here.
            with past_function_modes():
                outputs = attempt(tensors[:inputs], tensors[inputs:], options)
        if outputs is None:
            return own(*args, **kwargs)
        return outputs[0] if inputs == 1 else tuple(outputs)

    return fused_rotation


def _are_plain(inputs: tuple[Any, ...], tables: tuple[Any, ...], options: tuple[Any, ...]) -> bool:
    first, last, cos, sin = inputs[0], inputs[-1], tables[0], tables[-1]
    return (
        is_ordinary(first)
        and is_ordinary(last)
        and isinstance(cos, Tensor)
        and isinstance(sin, Tensor)
        and use_kernel(first, last, cos, sin)
        and first.dim() == last.dim()
        and cos.shape == sin.shape
        and cos.dtype == sin.dtype
        and first.device == last.device == cos.device == sin.device
        and all(option is None or isinstance(option, int | str) for option in options)
    )
