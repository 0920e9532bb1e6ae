"""The numbers behind deferred logits, which are computed once and only if something reads them."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fusezoo.ops._core.paths import needs_grad
from fusezoo.ops._core.private import checkpoint_frame, graph_in_progress
from fusezoo.ops._matmul import fastest_linear
from fusezoo.ops.cross_entropy.linear import autocast_dtype

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_STALE = (
    "fusezoo: these logits are computed when first used, because of swap(loss=True), but the "
    "output layer's weight has changed since the forward pass. Use them before the optimizer's "
    "step, or keep `logits.detach()`, or swap without loss=True"
)


def _checksums(weight: Tensor) -> Tensor:
    """A version counter would not do: fused optimizers and writes to `.data` pass it by."""
    integer = _INTEGERS[weight.element_size()]
    return weight.detach().view(integer).sum(1, dtype=integer)


def _apart_from_the_reader() -> AbstractContextManager[Any]:
    """Logits outlive the mode in which they happen to be read, and are computed only once."""
    if is_compiling():
        return nullcontext()
    if torch.is_inference_mode_enabled():
        return torch.inference_mode(False)
    if checkpoint_frame()[0] is not None:
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    return nullcontext()


class Call:
    """One call of an output layer, with all that it takes to make it later."""

    def __init__(
        self,
        tensors: tuple[Tensor, Tensor, Tensor | None],
        checksums: Tensor | None,  # None for a weight of its own
        autocast: torch.dtype | None,
        requires_grad: bool,
    ) -> None:
        self.input, self.weight, self.bias = tensors
        self.checksums, self.autocast, self.requires_grad = checksums, autocast, requires_grad
        self.is_fused = False  # whether a loss has gone round the logits
        self.is_read = False
        self.graph: str | None = None  # the one that holds the logits, and may yet drop them
        self.graph_length = 0
        self.values: list[Any] = []  # those still to be computed

    @staticmethod
    def of(input: Tensor, weight: Tensor, bias: Tensor | None, is_lent: bool) -> "Call":
        """`is_lent`: FSDP frees or refills the weight after the forward pass."""
        kept = weight.clone() if is_lent else weight if needs_grad(weight) else weight.detach()
        return Call(
            (input.clone(), kept, None if bias is None else bias.clone()),
            None if is_lent else _checksums(weight),
            autocast_dtype(input),
            needs_grad(input, weight, bias),
        )

    def twin(self) -> "Call":
        """With no values."""
        tensors = self.input, self.weight, self.bias
        twin = Call(tensors, self.checksums, self.autocast, self.requires_grad)
        twin.is_fused = self.is_fused
        return twin

    def is_computed(self) -> bool:
        if self.is_read or self.graph is None:
            return self.is_read
        if not (self.graph and is_dynamo_compiling()):
            return True
        return self.graph != graph_in_progress(self.graph_length)

    def under_its_autocast(self) -> AbstractContextManager[Any]:
        if autocast_dtype(self.input) == self.autocast:
            return nullcontext()
        return torch.autocast(self.input.device.type, self.autocast, self.autocast is not None)

    def checked(self, rows: Tensor, may_wait: bool) -> Tensor:
        """`rows`, if the weight is as it was. Where the host cannot ask, NaN is the error."""
        if self.checksums is None:
            return rows
        if is_compiling() or not (may_wait or rows.is_cpu):
            return torch.where((_checksums(self.weight) == self.checksums).all(), rows, torch.nan)
        weight = self.weight
        is_there = weight.device == rows.device and weight.untyped_storage().nbytes() > 0
        if not (is_there and torch.equal(_checksums(weight), self.checksums)):
            raise RuntimeError(_STALE)
        return rows

    def logits(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        alias = weight.view_as(weight)  # which no scope further out takes for the output layer's
        with self.under_its_autocast():
            return fastest_linear(self.checked(input, may_wait=True), alias, bias)

    def compute(self) -> None:
        """All its values at once, so that a later write to one reaches its views and no copy."""
        for entry in self.values:
            value = entry if isinstance(entry, Value) else entry()
            if value is not None and value.tensor is None:
                value.compute()
        self.values = []

    def read(self) -> None:
        self.compute()
        self.is_read = True


class Value:
    """The layer's output, or `step` of an earlier value."""

    def __init__(
        self,
        call: Call,
        earlier: "Value | None" = None,
        step: Callable[..., Tensor] | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.call, self.earlier, self.step = call, earlier, step
        self.args, self.kwargs = args, kwargs or {}
        self.requires_grad = call.requires_grad and torch.is_grad_enabled()
        self.tensor: Any = None
        self.hooks: dict[int, Any] | None = None
        call.values.append(self if is_compiling() else weakref.ref(self))

    def compute(self) -> None:
        call = self.call
        with _apart_from_the_reader(), torch.set_grad_enabled(self.requires_grad):
            if self.earlier is None or self.step is None:
                self.tensor = call.logits(call.input, call.weight, call.bias)
            else:
                self.tensor = self.step(self.earlier.tensor, *self.args, **self.kwargs)
        for hook in (self.hooks or {}).values():
            self.tensor.register_hook(hook)

    def twin(self, call: Call) -> "Value":
        earlier = None if self.earlier is None else self.earlier.twin(call)
        twin = Value(call, earlier, self.step, self.args, self.kwargs)
        twin.requires_grad = self.requires_grad
        return twin

    def anew(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.earlier is None or self.step is None:
            return self.call.logits(input, weight, bias)
        return self.step(self.earlier.anew(input, weight, bias), *self.args, **self.kwargs)
