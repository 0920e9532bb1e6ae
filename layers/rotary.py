"""Rotary position embeddings."""

import torch
from torch import Tensor, nn

from fusezoo.ops import rotary
from fusezoo.ops._core.checks import check_float_tensor, check_number, check_size
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops.reference._precision import compute_dtype

_NAME = "RotaryEmbedding"


class RotaryEmbedding(nn.Module):
    """Turns pair `i` of the first `dim` features by the angle `position * base ** (-2 * i / dim)`.

    It holds no tensors, so casting the module changes nothing: the angles are taken in float64.
    """

    def __init__(self, dim: int, base: float = 10000.0, *, interleaved: bool = False) -> None:
        super().__init__()
        check_size(_NAME, "dim", dim)
        if dim % 2:
            raise ValueError(f"{_NAME}: dim must be even, got {dim}")
        self.base = check_number(_NAME, "base", base)
        if self.base <= 0:
            raise ValueError(f"{_NAME}: base must be positive, got {base}")
        self.dim, self.interleaved = dim, interleaved

    def forward(self, input: Tensor, positions: Tensor | None = None) -> Tensor:
        """Rotates `input`, which is `(..., T, D)`.

        Args:
            input: Queries or keys, such as `(batch, heads, T, D)`.
            positions: `(T,)`, or `(batch, T)` for a row to each sequence. By default 0 to T - 1.
        """
        return _embed(input, positions, self.dim, self.base, self.interleaved)

    def cos_sin(
        self, positions: Tensor, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """The tables for `ops.rotary`, each `(*positions.shape, dim / 2)`, for layers to share."""
        _check_positions(positions)
        return _cos_sin(positions, self.dim, self.base, dtype)

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"


def _embed(
    input: Tensor, positions: Tensor | None, dim: int, base: float, interleaved: bool
) -> Tensor:
    if needs_detour(input, positions):
        return detour(_embed, input, positions, dim, base, interleaved)
    check_float_tensor(_NAME, "input", input)
    if input.dim() < 2 or input.shape[-1] < dim:
        raise ValueError(
            f"{_NAME}: input must have shape (..., T, D) with D >= {dim}, got {tuple(input.shape)}"
        )
    length = input.shape[-2]
    if positions is None:
        positions = torch.arange(length, device=input.device)
    _check_positions(positions)
    is_batched = positions.dim() == 2 and input.dim() > 2
    if is_batched and positions.shape in ((1, length), (input.shape[0], length)):
        positions = positions.view(positions.shape[0], *[1] * (input.dim() - 3), length)
    elif positions.shape != (length,):
        batched = f" or {(input.shape[0], length)}" if input.dim() > 2 else ""
        raise ValueError(
            f"{_NAME}: positions must have shape {(length,)}{batched} for an input of shape "
            f"{tuple(input.shape)}, got {tuple(positions.shape)}"
        )
    tables = _cos_sin(positions.to(input.device), dim, base, compute_dtype(input.dtype))
    return rotary(input, *tables, interleaved=interleaved)


def _check_positions(positions: object) -> None:
    if not isinstance(positions, Tensor):
        raise TypeError(f"{_NAME}: positions must be a Tensor, got {type(positions).__name__}")
    if positions.dtype == torch.bool or positions.is_complex():
        raise TypeError(f"{_NAME}: positions must be integers or floats, got {positions.dtype}")


def _cos_sin(positions: Tensor, dim: int, base: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    device = positions.device
    if positions.is_mps:  # it has no float64
        positions = positions.cpu()
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device) / -dim
    angles = positions.unsqueeze(-1) * base**exponents
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)
