"""What deferred logits can go through, and still be a linear layer's output to a fused loss."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    """`inner * linear(rows)`, or with an `outer`, `outer * tanh(inner * linear(rows))`."""

    rows: Tensor  # the layer's input, its features where the logits have their classes
    axis: int  # that place
    classes: int
    dtype: torch.dtype
    inner: float = 1.0
    outer: float | None = None

    def blank(self) -> Tensor:
        """The logits' shape and dtype, in one element. What reads it by a back door gets NaN."""
        shape = list(self.rows.shape)
        shape[self.axis] = self.classes
        return self.rows.new_full((), math.nan, dtype=self.dtype).expand(shape)


# Each rule takes (function, form, the other arguments), and gives a form or None.
Rule = Callable[..., Form | None]


def _same(func: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    return None if args or kwargs else form


def _cast(func: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    cast = func(form.rows.new_empty(0, dtype=form.dtype), *args, **kwargs)
    if cast.device != form.rows.device or cast.dtype not in (form.dtype, _wider(form.dtype)):
        return None
    return form._replace(dtype=cast.dtype)


def _wider(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _reshaped(func: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    if form.axis != form.rows.dim() - 1 or any(isinstance(arg, torch.dtype) for arg in args):
        return None
    blank = func(form.blank(), *args, **kwargs)
    if blank.dim() == 0 or blank.shape[-1] != form.classes or blank.dtype != form.dtype:
        return None
    rows = form.rows.reshape(*blank.shape[:-1], form.rows.shape[-1])
    return form._replace(rows=rows, axis=rows.dim() - 1)


def _permuted(func: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    marker = form.rows.new_empty([int(dim != form.axis) for dim in range(form.rows.dim())])
    axis = list(func(marker, *args, **kwargs).shape).index(0)
    return form._replace(rows=func(form.rows, *args, **kwargs), axis=axis)


def _indexed(func: Any, form: Form, index: Any) -> Form | None:
    items = index if isinstance(index, tuple) else (index,)
    if form.axis != form.rows.dim() - 1 or not items or not all(map(_is_plain_index, items)):
        return None
    last = items[-1]
    is_whole = isinstance(last, slice) and all(
        x is None for x in (last.start, last.stop, last.step)
    )
    has_ellipsis = any(item is Ellipsis for item in items)
    if not (is_whole or last is Ellipsis or (not has_ellipsis and _depth(items) <= form.axis)):
        return None
    if last is Ellipsis and _depth(items) > form.axis:
        return None
    rows = form.rows[index]
    return form._replace(rows=rows, axis=rows.dim() - 1)


def _is_plain_index(item: Any) -> bool:
    if isinstance(item, Tensor):
        return type(item) is Tensor and item.dim() > 0 and item.dtype in (torch.bool, torch.int64)
    return item is None or item is Ellipsis or type(item) is slice or type(item) is int


def _depth(items: tuple[Any, ...]) -> int:
    """How many dimensions they use up."""
    return sum(
        item.dim() if isinstance(item, Tensor) and item.dtype == torch.bool else 1
        for item in items
        if item is not None and item is not Ellipsis
    )


def _scaled(form: Form, factor: float) -> Form | None:
    if form.outer is None:
        form = form._replace(inner=form.inner * factor)
    else:
        form = form._replace(outer=form.outer * factor)
    # Far from 1, the input of the layer could leave the range that its output stays in.
    outer = 1.0 if form.outer is None else form.outer
    return form if 2.0**-12 <= abs(form.inner * outer) <= 2.0**12 else None


def _is_number(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not kwargs and type(args[0]) in (int, float) and args[0] != 0


def _times(func: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    return _scaled(form, args[0]) if _is_number(args, kwargs) else None


def _over(func: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    return _scaled(form, 1 / args[0]) if _is_number(args, kwargs) else None


def _tanh(func: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    return None if args or kwargs or form.outer is not None else form._replace(outer=1.0)


def _table(rules: dict[str, Rule]) -> dict[Any, Rule]:
    return {
        function: rule
        for names, rule in rules.items()
        for name in names.split()
        for owner in (Tensor, torch)
        if callable(function := getattr(owner, name, None))
    }


RULES = _table(
    {
        "contiguous clone": _same,
        "float to type_as": _cast,
        "view reshape flatten unflatten squeeze unsqueeze": _reshaped,
        "transpose swapaxes permute movedim": _permuted,
        "__getitem__": _indexed,
        "mul __mul__ __rmul__": _times,
        "div true_divide __truediv__": _over,
        "tanh": _tanh,
    }
)
