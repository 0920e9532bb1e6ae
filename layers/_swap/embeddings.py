"""A language model's large embeddings, and their tie to its output layer, for one call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from fusezoo.layers._redirect import Replacement
from fusezoo.ops._core.paths import needs_grad, use_kernel
from fusezoo.ops._embedding import embedding

_FEWEST_WEIGHTS = 2**20  # a smaller table is filled sooner than its rows are sorted


class Embeddings:
    def __init__(self) -> None:
        self._tied: list[tuple[Tensor, Tensor]] = []

    def replacements(self) -> tuple[Replacement, ...]:
        if torch.compiler.is_compiling():
            return ()
        return (functional.embedding, self._embed), (_tied_further_out, self.tied)

    def tied(self, weight: Tensor) -> Tensor:
        """`weight` for an output layer, so that it and an embedding share one gradient."""
        if torch.compiler.is_compiling():
            return weight
        for embedded, tied in self._tied:
            if embedded is weight and tied.is_set_to(weight):
                return tied
        return _tied_further_out(weight)

    def _embed(
        self,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Any:
        if (
            torch.compiler.is_compiling()
            or not (weight.is_cpu and input.is_cpu and use_kernel(weight, input))
            or not (needs_grad(weight) and weight.is_floating_point())
            or weight.dim() != 2
            or weight.numel() < _FEWEST_WEIGHTS
            or input.is_nested
            or not 0 <= (padding_idx or 0) < len(weight)
            or max_norm is not None
            or scale_grad_by_freq
            or sparse
        ):
            return NotImplemented
        output, tied = embedding(input, weight, padding_idx)
        self._tied.append((weight, tied))
        return output


def _tied_further_out(weight: Tensor) -> Tensor:
    """The scope of an enclosing module replaces this, as it does torch's functions."""
    if has_torch_function((weight,)):
        return handle_torch_function(_tied_further_out, (weight,), weight)
    return weight
