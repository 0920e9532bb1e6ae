"""Logits that are not computed until something other than a cross-entropy needs them."""

import math
import sys
import warnings
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional
from torch.overrides import enable_reentrant_dispatch
from torch.utils.hooks import RemovableHandle

from fusezoo.layers._swap.loss.forms import RULES, Form
from fusezoo.layers._swap.loss.values import Call, Value
from fusezoo.ops import cross_entropy, linear_cross_entropy
from fusezoo.ops._core import private
from fusezoo.ops._core.op import reference_gradients
from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops.cross_entropy.linear import autocast_dtype


def _getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


_OF_FORM = {
    *_getters("shape ndim dtype device layout itemsize nbytes"),
    *_getters("is_cpu is_cuda is_meta is_nested is_quantized is_sparse"),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.nelement, Tensor.__len__, Tensor.get_device),
    *(Tensor.element_size, Tensor.is_floating_point, Tensor.is_complex),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}
_REQUIRES_GRAD, _GRAD_FN = _getters("requires_grad grad_fn")
_VIEWED = private.view_base_getter


class Deferred(Tensor):
    """Logits of `swap(loss=True)`. They are computed at their first use, with their gradient."""

    form: Form
    value: Value
    link: Any  # its node in autograd's graph, as it was made

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not is_dynamo_compiling() and private.is_compiler_at_work():  # it describes an input
            return super().__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        return _dispatch(func, args, kwargs or {})

    def _fusezoo_cross_entropy(
        self, target: Tensor, weight: Tensor | None, **options: Any
    ) -> Tensor:
        """What `ops.cross_entropy` does with these."""
        if not _is_deferred(self):
            return cross_entropy(_values_of(self), target, weight, **options)
        form, call = self.form, self.value.call
        is_capped_twice = form.outer is not None and options.get("softcap") is not None
        if (
            not _is_pending(self)
            or is_capped_twice
            or form.axis != min(1, form.rows.dim() - 1)
            or not isinstance(target, Tensor)
            or target.is_floating_point()
        ):
            return cross_entropy(_values_of(self), target, weight, **options)
        rows = call.checked(form.rows, may_wait=False).movedim(form.axis, -1)
        bias, factor = call.bias, form.inner
        if form.outer is not None:
            factor, options = factor * form.outer, {**options, "softcap": abs(form.outer)}
        if not math.isclose(factor, 1.0, rel_tol=1e-15):
            rows, bias = rows * factor, None if bias is None else bias * factor
        call.is_fused = True
        with call.under_its_autocast():
            return linear_cross_entropy(
                rows, call.weight, target, linear_bias=bias, weight=weight, **options
            )


class _Linked(Deferred):
    """Also right for what passes `__torch_function__` by: C++ and `autograd.Function`s.

    torch.compile cannot make such a tensor.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _dispatch_eagerly(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        def computed(logits: Deferred) -> Tensor:
            with enable_reentrant_dispatch():
                logits.value.call.read()
            return logits.value.tensor.detach()  # type: ignore[no-any-return]

        return func(*_replaced(args, computed), **_replaced(kwargs or {}, computed))

    # Dynamo 2.13 recurses without end on these operators, unless they are written in Python.
    def __imul__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.div_(other)

    def __ifloordiv__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.floor_divide_(other)

    def __imod__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.remainder_(other)


class _Link(torch.autograd.Function):
    """Takes the gradient that comes to a deferred tensor itself, and not to its values."""

    @staticmethod
    def forward(ctx: Any, form: Form, value: Value, *tensors: Any) -> Tensor:
        ctx.value = value
        ctx.set_materialize_grads(False)
        return form.blank().as_subclass(_Linked)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        value, call = ctx.value, ctx.value.call
        if grad is None:
            return (None,) * 5
        if value.tensor is not None and private.version(value.tensor):
            raise RuntimeError(
                "fusezoo: logits of swap(loss=True) were changed in place and also given to an "
                "autograd.Function. Take `logits = logits + 0` first"
            )
        tensors = call.input, call.weight, call.bias
        return None, None, *reference_gradients(value.anew, tensors, (), grad)


class _Filled(torch.autograd.Function):
    """The values of a deferred tensor, with the gradient that goes to that tensor."""

    @staticmethod
    def forward(ctx: Any, logits: Deferred) -> Any:
        return logits.value.tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _is_deferred(item: Any) -> bool:
    """Dynamo gives the rows of logits that it iterates over their class, and nothing else."""
    return isinstance(item, Deferred) and hasattr(item, "value")


def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = NotImplemented
    if func is functional.cross_entropy:
        output = fused_cross_entropy(*args, **kwargs)
    elif args and _is_deferred(args[0]) and not args[0].value.call.is_computed():
        output = _without_values(func, args[0], args[1:], kwargs)
    if output is NotImplemented:
        return func(*_with_values(args), **_with_values(kwargs))
    return output


def _dispatch_eagerly(*arguments: Any) -> Any:
    """Without the compiler's import, unless someone else has paid for it."""
    return (_dispatch_uncompiled if "torch._dynamo" in sys.modules else _dispatch)(*arguments)


_dispatch_uncompiled = private.disable_dynamo(_dispatch)


def defer(input: Tensor, weight: Tensor, bias: Tensor | None, is_lent: bool) -> Any:
    """As `F.linear`, or NotImplemented to leave to torch a call that it may refuse."""
    dtype = autocast_dtype(input)
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if (
        input.is_nested
        or input.dim() == 0
        or input.numel() == 0
        or weight.shape[1:] != input.shape[-1:]
        or not (bias is None or bias.shape == weight.shape[:1])
        or not all(t.is_floating_point() and t.device == input.device for t in tensors)
        or not (dtype is not None or all(t.dtype == input.dtype for t in tensors))
    ):
        return NotImplemented
    call = Call.of(input, weight, bias, is_lent)
    form = Form(call.input, input.dim() - 1, weight.shape[0], dtype or input.dtype)
    return _deferred(form, Value(call))


def fused_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """As `F.cross_entropy`, or NotImplemented to leave the call to torch."""
    if (
        size_average is not None
        or reduce is not None
        or target.is_floating_point()
        or not use_kernel(target, weight, None if isinstance(input, Deferred) else input)
        or input.is_nested
    ):
        return NotImplemented
    return cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def _deferred(form: Form, value: Value) -> Deferred:
    call = value.call
    if is_compiling():
        call.compute()
        call.graph_length = private.graph_length()
        call.graph = private.graph_in_progress(call.graph_length)
        return _wrapped(value.tensor, form, value)
    logits: Deferred = _Link.apply(form, value, call.input, call.weight, call.bias)  # type: ignore[no-untyped-call]
    logits.form, logits.value, logits.link = form, value, _node_of(logits)
    return logits


def _wrapped(tensor: Tensor, form: Form, value: Value) -> Deferred:
    logits = tensor.as_subclass(Deferred)
    logits.form, logits.value, logits.link = form, value, None
    return logits


def without_logits(logits: Deferred) -> Deferred:
    """While compiling: if a loss has gone round them, the same logits with no values behind."""
    if not _is_deferred(logits):
        return logits
    call = logits.value.call
    if not call.is_fused or call.is_computed():
        return logits
    return _wrapped(logits.form.blank(), logits.form, logits.value.twin(call.twin()))


def _node_of(logits: Deferred) -> Any:
    return super(Deferred, type(logits)).__torch_function__(_GRAD_FN, (), (logits,))  # type: ignore[no-untyped-call]


def _is_adopted(logits: Deferred) -> bool:
    """Whether an `autograd.Function` has returned it, as DDP's does, and so awaits its gradient."""
    if is_compiling() or logits.value.call.graph is not None:
        return False
    return _node_of(logits) is not logits.link


def _is_pending(logits: Deferred) -> bool:
    """Whether the layer's input and weight can stand for the logits, in value and in gradient."""
    value = logits.value
    return (
        not value.call.is_computed()
        and value.requires_grad == value.call.requires_grad
        and value.hooks is None
        and not _is_adopted(logits)
    )


def _without_values(func: Any, logits: Deferred, args: tuple[Any, ...], kwargs: Any) -> Any:
    """The result of `func(logits, ...)`, or NotImplemented if it takes their values."""
    value = logits.value
    if func in _OF_FORM:
        return func(logits.form.blank(), *args, **kwargs)
    if func in RULES:
        # Without its gradient, a tensor is about to be read, unless DDP is copying it.
        keeps_grad = torch.is_grad_enabled() or not value.requires_grad or func is Tensor.clone
        if not (keeps_grad and _is_pending(logits)):
            return NotImplemented
        args, kwargs = _replaced((args, kwargs), _kept, Tensor)
        form = RULES[func](func, logits.form, *args, **kwargs)
        if form is None or value.call.is_computed():
            return NotImplemented
        return _deferred(form, Value(value.call, value, func, args, kwargs))
    if func == _REQUIRES_GRAD:
        return value.requires_grad or _is_adopted(logits)
    if is_compiling():
        return NotImplemented
    if func == _GRAD_FN and (node := _node_of(logits)) is not None:
        return node
    if func == _VIEWED:
        return None
    if func in (Tensor.register_hook, Tensor.retain_grad) and value.call.is_fused:
        return _watch(logits, *args, *kwargs.values())
    return NotImplemented


def _kept(argument: Tensor) -> Tensor:
    """A step is taken later, when an index may have changed."""
    return argument if argument.is_floating_point() else argument.clone()


def _watch(logits: Deferred, hook: Any = None) -> Any:
    value = logits.value
    if value.call.checksums is not None:  # FSDP hooks every output, and only wants to know when
        warnings.warn(
            "fusezoo: with swap(loss=True) the loss has gone round these logits, so their "
            "gradient lacks its part. Ask for it before the loss, or swap without loss=True",
            stacklevel=2,
        )
    if hook is None or not value.requires_grad:
        return NotImplemented
    value.hooks = value.hooks or OrderedDict()
    handle = RemovableHandle(value.hooks)
    value.hooks[handle.id] = hook
    return handle


def _values_of(logits: Deferred) -> Tensor:
    if not _is_deferred(logits):
        with private.past_function_modes():
            return logits.view_as(logits)
    value = logits.value
    is_unlinked = logits.link is None and value.call.graph is None
    if not is_compiling() and value.requires_grad and is_unlinked:
        _refuse_custom_function()
    value.call.read()
    if _is_adopted(logits):
        with torch.enable_grad():
            value.tensor, logits.link = _Filled.apply(logits), _node_of(logits)  # type: ignore[no-untyped-call]
    return value.tensor  # type: ignore[no-any-return]


def _refuse_custom_function() -> None:
    if private.is_inside_custom_function():
        raise RuntimeError(
            "fusezoo: an autograd.Function cannot see the gradient of logits that a compiled model "
            "has deferred for swap(loss=True). Pass it `logits + 0`"
        )


def _with_values(arguments: Any) -> Any:
    return _replaced(arguments, _values_of)


def _replaced(item: Any, change: Any, kind: type = Deferred) -> Any:
    if isinstance(item, kind):
        return change(item)
    if type(item) in (tuple, list):
        return type(item)([_replaced(part, change, kind) for part in item])
    if type(item) is dict:
        return {name: _replaced(part, change, kind) for name, part in item.items()}
    return item
