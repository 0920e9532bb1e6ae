"""The pair of kernel ops behind layer_norm and rms_norm."""

from typing import Any

from torch import Tensor

from fusezoo.ops._core.native import define
from fusezoo.ops._fakes import dense_like, statistics_like

_SETTINGS = "int dims, float weight_offset, float eps, bool rms"


@define(
    f"norm_forward(Tensor input, Tensor? weight, Tensor? bias, {_SETTINGS}) -> (Tensor, Tensor)"
)
def norm_forward(
    input: Tensor, _w: object, _b: object, dims: int, _offset: float, _eps: float, rms: bool
) -> tuple[Tensor | None, Tensor]:
    return dense_like(input), statistics_like(input, dims, rms)


@define(
    "norm_backward(Tensor grad_output, Tensor input, Tensor statistics, Tensor? weight, "
    f"Tensor? bias, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
def norm_backward(
    _dy: Tensor, input: Tensor, _stats: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    return dense_like(input), dense_like(weight), dense_like(bias)
