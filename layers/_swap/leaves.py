"""The fused forwards of norm and GELU classes that libraries define for themselves."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusezoo import ops
from fusezoo.ops._core.layouts import in_memory_order
from fusezoo.ops._core.paths import use_kernel

_OUTPUT_DTYPES: dict[tuple[Any, ...], torch.dtype] = {}


@dataclass(frozen=True)
class Leaf:
    """A one-input formula that a module was found to compute."""

    # The plain attributes that the module had when probed. Once one changes, the finding is void.
    settings: tuple[tuple[str, Any], ...]
    # Whether the stock output is laid out like the input, on which a later `view` may rely.
    keeps_strides: bool

    elementwise: ClassVar[bool] = False

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The trailing shape that every input has."""
        return ()

    def tensors(self, module: nn.Module) -> tuple[Tensor | None, ...]:
        return ()

    def compute(self, input: Tensor, *tensors: Tensor | None) -> Tensor:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not self.covers(module, args[0]):
            return NotImplemented
        return self.run(module, args[0], self.tensors(module))

    def covers(self, module: nn.Module, input: Any) -> bool:
        if not is_ordinary(input) or input.dim() < len(self.row_shape):
            return False
        if input.shape[input.dim() - len(self.row_shape) :] != self.row_shape:
            return False
        for name, probed in self.settings:
            value = getattr(module, name, None)
            if type(value) is not type(probed) or value != probed:
                return False
        return True

    def run(self, module: nn.Module, input: Tensor, tensors: tuple[Tensor | None, ...]) -> Any:
        if not use_kernel(input, *tensors):
            return NotImplemented
        if not self.keeps_strides or input.is_contiguous():
            return self._run_in_stock_dtype(module, input, tensors)
        # Rows have to stay last when the dimensions are put in memory order.
        rows_are_last = len(self.row_shape) <= 1 and min(input.stride()) == input.stride(-1)
        if torch.compiler.is_compiling() or not (self.elementwise or rows_are_last):
            return NotImplemented
        return in_memory_order(lambda rows: self._run_in_stock_dtype(module, rows, tensors), input)

    def _run_in_stock_dtype(
        self, module: nn.Module, input: Tensor, tensors: tuple[Tensor | None, ...]
    ) -> Tensor:
        dtype = self._stock_dtype(module, input, tensors)
        if dtype != input.dtype:
            input = input.to(torch.promote_types(input.dtype, dtype))
        output = self.compute(input, *tensors)
        return output if output.dtype == dtype else output.to(dtype)

    def _stock_dtype(
        self, module: nn.Module, input: Tensor, tensors: tuple[Tensor | None, ...]
    ) -> torch.dtype:
        """Asks the stock forward, on one row: classes differ, and so does autocast by device."""
        if torch.compiler.is_compiling():
            return self._run_stock_row(module, input).dtype  # the compiler drops the unused ops
        device = input.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (type(module), device, autocast, input.dtype)
        key += tuple(None if tensor is None else tensor.dtype for tensor in tensors)  # type: ignore[assignment]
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
    kind: str  # "layer" or "rms"
    shape: tuple[int, ...]  # empty for the last dimension, whatever its width
    eps: float
    weight: str | None  # attribute names
    bias: str | None
    weight_offset: float

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape

    def covers(self, module: nn.Module, input: Any) -> bool:
        return super().covers(module, input) and input.dim() > 0

    def tensors(self, module: nn.Module) -> tuple[Tensor | None, ...]:
        return tuple(getattr(module, name) if name else None for name in (self.weight, self.bias))

    def compute(self, input: Tensor, *tensors: Tensor | None) -> Tensor:
        weight, bias = tensors
        shape = self.shape or (input.shape[-1],)
        if self.kind == "rms":
            output = ops.rms_norm(input, shape, weight, self.eps, weight_offset=self.weight_offset)
            return output if bias is None else output + bias
        if weight is not None and self.weight_offset:
            # In half precision the sum would round away most of a small weight.
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
            weight = weight + self.weight_offset
        return ops.layer_norm(input, shape, weight, bias, self.eps)

    def describe(self) -> str:
        scale = f" scaled by {self.weight_offset:g} + {self.weight}" if self.weight_offset else ""
        return f"{self.kind}_norm{scale}"


@dataclass(frozen=True)
class Gelu(Leaf):
    approximate: str

    elementwise: ClassVar[bool] = True

    def compute(self, input: Tensor, *tensors: Tensor | None) -> Tensor:
        return ops.bias_gelu(input, tensors[0] if tensors else None, self.approximate)

    def describe(self) -> str:
        return "gelu" if self.approximate == "none" else "gelu (tanh form)"


def is_ordinary(input: Any) -> bool:
    """Whether `input` is a dense floating-point tensor, the only kind that probes cover."""
    return (
        isinstance(input, Tensor)
        and input.is_floating_point()
        and input.layout == torch.strided
        and not input.is_nested
    )
