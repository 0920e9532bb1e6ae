"""Dropout on the fused kernel."""

from typing import Any

from torch import Tensor, nn

from fusezoo.layers._redirect import redirected
from fusezoo.layers._stock import lacks_kernels, original, refuse_script, run_as
from fusezoo.ops import dropout

_TORCH_FORWARD = original(nn.Dropout)


class FusedDropout(nn.Dropout):
    """`nn.Dropout`, saving one bit an element. Its masks differ from torch's for the same seed."""

    __prepare_scriptable__ = refuse_script

    def forward(self, input: Tensor) -> Tensor:
        if nn.Dropout.forward is not _TORCH_FORWARD:
            # A patch may come between a forward pass and its recomputation; the masks must stay.
            return redirected(_REPLACEMENTS, run_as, nn.Dropout, self, input)
        if type(input) is Tensor and (not self.training or self.p == 0):
            return input
        if lacks_kernels(input):
            return run_as(nn.Dropout, self, input)
        return _drop(input, self.p, self.training, self.inplace)


def _drop(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or p == 0:
        return input  # of any dtype, as torch allows
    output = dropout(input, p)
    return input.copy_(output) if inplace else output


def _drop_tensor(input: Any, *args: Any, **kwargs: Any) -> Any:
    return _drop(input, *args, **kwargs) if isinstance(input, Tensor) else NotImplemented


_REPLACEMENTS = ((nn.functional.dropout, _drop_tensor),)
