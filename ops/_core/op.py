"""The one op base: an op states its reference and its kernels, and this does the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from fusezoo.ops._core.layouts import in_memory_order
from fusezoo.ops._core.paths import needs_grad, use_kernel, uses_stand_in
from fusezoo.ops._core.private import bare_apply, is_exporting

Result = TypeVar("Result")
Rule = Callable[..., Any]
Tensors = tuple[Any, ...]  # the first is a tensor; the others may be None


@dataclass(eq=False)
class Op(Generic[Result]):
    """A differentiable function of `(*tensors, *settings)`, which have passed their checks."""

    name: str
    reference: Callable[..., Result]  # in plain torch, and right at any order of derivative
    kernel: Callable[..., Result]  # the same outputs, where no gradient is wanted
    backward: Rule  # (*grads, *saved, *settings) -> one gradient or None for each tensor
    # -> (outputs, saved, settings for backward). By default `kernel`, saving its arguments.
    forward: Rule | None = None
    # As `backward`, but differentiable. Without a `forward`, the reference's gradient will do.
    graph_backward: Rule | None = None
    # torch's own op, for ordinary training where there is no kernel.
    stand_in: Callable[..., Result] | None = None
    stand_in_differentiates_once: bool = False  # its higher derivatives are wrong or missing
    accepts: Callable[..., bool] = use_kernel  # asked of the tensors, and later of the grads
    elementwise: bool = False  # given one tensor alone, it keeps that tensor's order in memory
    zero_fills_grads: bool = True  # or else the grad of an unused output is None

    def __post_init__(self) -> None:
        def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Any) -> Any:
            if self.forward is None:
                outputs, saved = self.kernel(*tensors + settings), tensors
            else:
                outputs, saved, settings = self.forward(*tensors + settings)
            ctx.save_for_backward(*saved)
            ctx.settings = settings
            if not (self.zero_fills_grads or is_dynamo_compiling()):
                ctx.set_materialize_grads(False)
            return outputs

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            saved, settings = ctx.saved_tensors, ctx.settings
            if grads[0] is not None and (
                (not is_grad_enabled() and self.accepts(*grads)) or is_compiling()
            ):
                return None, *self.backward(*grads, *saved, *settings)
            if self.graph_backward is None:
                return None, *reference_gradients(self.reference, saved, settings, grads)
            return None, *self.graph_backward(*grads, *saved, *settings)

        # This style of Function costs less a call than setup_context or register_autograd.
        rules = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._node: Any = type(self.name, (torch.autograd.Function,), rules)
        self._apply: Callable[..., Result] = bare_apply(self._node)

    def run(
        self, tensors: Tensors, settings: tuple[Any, ...] = (), ordered: bool = False
    ) -> Result:
        if self.elementwise and not (ordered or tensors[0].is_contiguous() or is_exporting()):
            return self._run_in_memory_order(tensors, settings)
        if self.accepts(*tensors):
            for tensor in tensors if is_grad_enabled() else ():
                if tensor is not None and tensor.requires_grad:
                    if is_dynamo_compiling():  # it refuses a tensor that is given twice
                        return cast(Result, self._node.apply(settings, *_aliases(tensors)))
                    return self._apply(settings, *tensors)
            return self.kernel(*tensors + settings)
        if self.stand_in is None or not uses_stand_in(*tensors):
            return self.reference(*tensors, *settings)
        output: Any = self.stand_in(*tensors, *settings)
        rederives = self.stand_in_differentiates_once and not is_compiling()
        if rederives and output.requires_grad:
            output = _rederived(self.reference, settings, output, *tensors)
        return cast(Result, output)

    def _run_in_memory_order(self, tensors: Tensors, settings: tuple[Any, ...]) -> Result:
        first, *others = tensors
        if any(other is not None for other in others):
            return self.run(tensors, settings, True)
        return in_memory_order(lambda dense: self.run((dense, *others), settings, True), first)


class _Rederived(torch.autograd.Function):
    """Leaves a gradient to the op that made `output`, or under create_graph to the reference."""

    @staticmethod
    def forward(ctx: Any, reference: Rule, settings: Any, output: Tensor, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.reference, ctx.settings, ctx.count = reference, settings, len(tensors)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not is_grad_enabled():
            return None, None, grad, *[None] * ctx.count
        grads = reference_gradients(ctx.reference, ctx.saved_tensors, ctx.settings, grad)
        return None, None, None, *grads


_rederived = bare_apply(_Rederived)


def _aliases(tensors: Tensors) -> list[Any]:
    return [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]


def reference_gradients(
    reference: Rule, tensors: Tensors, settings: Sequence[object], grads: Tensor | Tensors
) -> list[Any]:
    """Differentiates `reference(*tensors, *settings)` by autograd, inside a backward pass."""
    create_graph = is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these derivatives partial, even where one input was computed from another.
        aliases = _aliases(tensors)
        outputs = reference(*aliases, *settings)
        wanted = [needs_grad(alias) for alias in aliases]
    sources = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(outputs, sources, grads, create_graph=create_graph))
    return [next(found) if wants else None for wants in wanted]
