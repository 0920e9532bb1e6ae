"""The fused forwards of norm and GELU classes that libraries define for themselves."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusezoo import ops
from fusezoo.layers._replay import as_in_forward
from fusezoo.layers._swap.fusion import Fusion, Method
from fusezoo.layers._swap.source import Code
from fusezoo.ops._core.layouts import in_memory_order
from fusezoo.ops._core.paths import device_type, use_kernel

_OUTPUT_DTYPES: dict[tuple[Any, ...], torch.dtype] = {}


@dataclass(frozen=True)
class Leaf(Fusion):
    """A one-input formula that a module was found to compute."""

    # The settings that the module had when probed. Once one changes, the finding is void.
    assumptions: Code
    # Whether the stock output is laid out like the input, on which a later `view` may rely.
    keeps_strides: bool

    kind = "leaf"
    is_body = True
    elementwise: ClassVar[bool] = False

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The trailing shape that every input has."""
        return ()

    def tensors(self, module: nn.Module) -> tuple[Tensor | None, ...] | None:
        """The operands that `compute` takes from the module; None if they are not as probed."""
        return ()

    def compute(self, input: Tensor, *tensors: Tensor | None) -> Tensor:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Method]:
        hold = self.assumptions.function()

        def fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs and self.covers(args[0]):
                holds = as_in_forward(hold(module), module, "assumptions")
                tensors = self.tensors(module) if holds else None
                output = None if tensors is None else self.run(module, args[0], tensors)
                if output is not None:
                    return output
            return forward(module, *args, **kwargs)

        return {"forward": fused, "_fusezoo_assumptions_hold": hold}

    def covers(self, input: Any) -> bool:
        return is_ordinary(input)

    def run(
        self, module: nn.Module, input: Tensor, tensors: tuple[Tensor | None, ...]
    ) -> Tensor | None:
        if not use_kernel(input, *tensors):
            return None
        if not self.keeps_strides or input.is_contiguous():
            return self._run_in_stock_dtype(module, input.contiguous(), tensors)
        # Rows have to stay last when the dimensions are put in memory order.
        rows_are_last = len(self.row_shape) <= 1 and min(input.stride()) == input.stride(-1)
        if torch.compiler.is_compiling() or not (self.elementwise or rows_are_last):
            return None
        return in_memory_order(lambda rows: self._run_in_stock_dtype(module, rows, tensors), input)

    def _run_in_stock_dtype(
        self, module: nn.Module, input: Tensor, tensors: tuple[Tensor | None, ...]
    ) -> Tensor:
        dtype = self.stock_dtype(module, input, tensors)
        if dtype != input.dtype:
            input = input.to(torch.promote_types(input.dtype, dtype))
        output = self.compute(input, *tensors)
        return output if output.dtype == dtype else output.to(dtype)

    def stock_dtype(
        self, module: nn.Module, input: Tensor, tensors: tuple[Tensor | None, ...]
    ) -> torch.dtype:
        """Asks the stock forward, on one row: classes differ, and so does autocast by device."""
        if torch.compiler.is_compiling():
            return self._run_stock_row(module, input).dtype  # the compiler drops the unused ops
        device = device_type(input)
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        key = (type(module), device, autocast, input.dtype, *dtypes)
        if key not in _OUTPUT_DTYPES:
            _OUTPUT_DTYPES[key] = self._run_stock_row(module, input).dtype
        return _OUTPUT_DTYPES[key]

    def _run_stock_row(self, module: Any, input: Tensor) -> Tensor:
        row = input.new_ones(1, *self.row_shape or (2,))
        with torch.no_grad():
            output: Tensor = module._fusezoo_stock.forward(module, row)
        return output


@dataclass(frozen=True)
class Norm(Leaf):
    formula: str  # "layer" or "rms"
    shape: tuple[int, ...]  # empty for the last dimension, whatever its width
    eps: float
    weight: str | None  # attribute names
    bias: str | None
    weight_offset: float

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape

    def covers(self, input: Any) -> bool:
        if not is_ordinary(input):
            return False
        shape: tuple[int, ...] = input.shape
        return shape[-len(self.shape) :] == self.shape if self.shape else len(shape) > 0

    def tensors(self, module: nn.Module) -> tuple[Tensor | None, ...] | None:
        weight = getattr(module, self.weight, None) if self.weight else None
        bias = getattr(module, self.bias, None) if self.bias else None
        if (self.weight and not self._fits(weight)) or (self.bias and not self._fits(bias)):
            return None
        return weight, bias

    def _fits(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == self.shape and value.is_floating_point()

    def compute(self, input: Tensor, *tensors: Tensor | None) -> Tensor:
        weight, bias = tensors
        shape = self.shape or (input.shape[-1],)
        if self.formula == "rms":
            output = ops.rms_norm(input, shape, weight, self.eps, weight_offset=self.weight_offset)
            return output if bias is None else output + bias
        if weight is not None and self.weight_offset:
            # In half precision the sum would round away most of a small weight.
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
            weight = weight + self.weight_offset
        return ops.layer_norm(input, shape, weight, bias, self.eps)

    def describe(self) -> str:
        scale = f" scaled by {self.weight_offset:g} + {self.weight}" if self.weight_offset else ""
        return f"{self.formula}_norm{scale}"


@dataclass(frozen=True)
class Gelu(Leaf):
    approximate: str

    elementwise: ClassVar[bool] = True

    def compute(self, input: Tensor, *tensors: Tensor | None) -> Tensor:
        return ops.bias_gelu(input, tensors[0] if tensors else None, self.approximate)

    def describe(self) -> str:
        return "gelu" if self.approximate == "none" else "gelu (tanh form)"


@dataclass(frozen=True)
class Silu(Leaf):
    """It has no kernel of its own, so it is never swapped: only a gate takes it in."""

    elementwise: ClassVar[bool] = True

    def compute(self, input: Tensor, *tensors: Tensor | None) -> Tensor:
        return input * input.sigmoid()

    def describe(self) -> str:
        return "silu"


def is_ordinary(input: Any) -> bool:
    """Whether `input` is a dense floating-point tensor, the only kind that probes cover."""
    return (
        isinstance(input, Tensor)
        and input.is_floating_point()
        and input.layout == torch.strided
        and not input.is_nested
    )
