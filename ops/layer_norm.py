"""Layer normalization."""

from collections.abc import Sequence

from torch import Tensor

from fusezoo.ops._core.checks import check_number
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops._norm import norm


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias` over the last dimensions.

    Args:
        input: `(..., *normalized_shape)`. The output has its shape and dtype.
        weight, bias: `normalized_shape`, of any float dtype.
    """
    if needs_detour(input, weight, bias):
        return detour(layer_norm, input, normalized_shape, weight, bias, eps)
    eps = check_number("layer_norm", "eps", eps, 0.0)
    return norm("layer_norm", input, normalized_shape, weight, bias, 0.0, eps)
