"""Finds, by running it on random tensors, in which forms a function is a rotation."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusezoo.layers._swap.rotation.forms import Form, Forms, Signature
from fusezoo.layers._swap.rotation.purity import LARGEST_NUMBER
from fusezoo.layers._swap.state import probing
from fusezoo.ops._core.checks import FLOAT_DTYPES
from fusezoo.ops._core.private import version
from fusezoo.ops.reference.rotary import rotary

# All different, and above any number in the function's code.
_SIZES = tuple(LARGEST_NUMBER + step for step in (1, 2, 3))
_WIDTH = 16
_TOLERANCE = 1e-5  # many compute in float32
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_Sample = tuple[list[Tensor], list[Tensor]]  # inputs and tables


def find_forms(function: Callable[..., Any]) -> tuple[Signature, Forms] | None:
    # Arguments in the wrong roles, complex ones above all, make torch warn.
    with probing(), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for signature in _signatures(function):
            forms = {}
            for options in _options(signature):
                probe = _Probe(function, signature, options)
                for ranks, form in probe.forms():
                    forms[(*options, *ranks)] = form
                if not forms:  # with its defaults, it is no rotation
                    break
            if forms:
                return signature, forms
    return None


def _signatures(function: Callable[..., Any]) -> Iterator[Signature]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    if any(p.kind is not p.POSITIONAL_OR_KEYWORD for p in parameters):
        return
    names = tuple(p.name for p in parameters)
    defaults = tuple(None if p.default is p.empty else p.default for p in parameters)
    required = sum(p.default is p.empty for p in parameters)
    for inputs, tensors in ((2, 4), (1, 3), (2, 3), (1, 2)):
        if required <= tensors <= len(names):
            yield Signature(names, defaults, inputs, tensors)


def _options(signature: Signature) -> Iterator[tuple[Any, ...]]:
    """The defaults, and then each int as 1 and 2: it may be the dimension of the heads."""
    defaults = signature.defaults[signature.tensors :]
    yield defaults
    for (place, default), value in itertools.product(enumerate(defaults), (1, 2)):
        if type(default) is int and default != value:
            yield (*defaults[:place], value, *defaults[place + 1 :])


class _Probe:
    """The yardstick is the reference in float64."""

    def __init__(self, function: Any, signature: Signature, options: tuple[Any, ...]) -> None:
        self.function, self.options, self.inputs = function, options, signature.inputs
        is_pair = signature.tensors - signature.inputs == 2
        self.tables = ("cos, sin", "sin, cos") if is_pair else ("complex", "stacked")
        self.generator = torch.Generator().manual_seed(0)

    def forms(self) -> Iterator[tuple[tuple[int, int], Form]]:
        """With the ranks of their inputs and tables."""
        for rank in (4, 3):
            for count in range(1, rank):
                form = next(self._candidates(rank, count), None)
                form = form and self._verified(form, _SIZES[: rank - 1])
                if form:
                    yield (rank, count + 1 + (form.tables == "stacked")), form

    def _candidates(self, rank: int, count: int) -> Iterator[Form]:
        sizes = _SIZES[: rank - 1]
        for places, tables, columns in itertools.product(
            itertools.combinations(range(rank - 1), count),
            self.tables,
            ("feature", "doubled", "pair"),
        ):
            if columns == "doubled" and tables in ("complex", "stacked"):
                continue
            shape = Form(tables, places, columns, False, False)
            sample = self._sample(shape, sizes)
            outputs = self._call(sample)
            for interleaved, backwards in itertools.product((False, True), repeat=2):
                form = replace(shape, interleaved=interleaved, backwards=backwards)
                if _agree(outputs, self._expected(form, sample) if outputs else []):
                    yield form

    def _verified(self, form: Form, sizes: Sequence[int]) -> Form | None:
        """`form` with the rest of what the function does, if it does nothing else."""
        for place, size in enumerate(own := [sizes[dim] for dim in form.places]):
            longer = [*own[:place], size + 2, *own[place + 1 :]]
            cutting = replace(form, cut=(*form.cut, place))
            form = cutting if self._fits(cutting, sizes, longer) else form
        partial = all(self._fits(form, sizes, turned=turned) for turned in (4, 10))
        keeps_order = self._keeps_order(form, sizes)
        if keeps_order is None or not self._has_the_gradients(form, sizes):
            return None
        # Equal sizes, sizes of 1 and broadcasts may take another branch. An error there is no harm.
        for case in itertools.product((1, 2, 3), repeat=len(sizes)):
            whole = [case[dim] for dim in form.places]
            for table in {tuple(whole), tuple(1 if size == 3 else size for size in whole)}:
                if self._fits(form, case, table) is False:
                    return None
        for width in (2, 6):
            if self._fits(form, sizes, width=width, turned=width, scale=1e3) is False:
                return None
        return replace(
            form, partial=partial, keeps_order=keeps_order, dtypes=self._dtypes(form, sizes)
        )

    def _fits(self, form: Form, *args: Any, **kwargs: Any) -> bool | None:
        """None if the function raises."""
        sample = self._sample(form, *args, **kwargs)
        outputs = self._call(sample)
        return None if outputs is None else _agree(outputs, self._expected(form, sample))

    def _keeps_order(self, form: Form, sizes: Sequence[int]) -> bool | None:
        """None if its outputs lie neither in rows nor as its inputs do."""
        inputs, tables = self._sample(form, sizes)
        inputs = [x.transpose(-2, -3).contiguous().transpose(-2, -3) for x in inputs]
        outputs = self._call((inputs, tables)) or []
        if not _agree(outputs, self._expected(form, (inputs, tables))):
            return None
        if all(output.is_contiguous() for output in outputs):
            return False
        return all(y.stride() == x.stride() for x, y in zip(inputs, outputs, strict=True)) or None

    def _has_the_gradients(self, form: Form, sizes: Sequence[int]) -> bool:
        inputs, tables = sample = self._sample(form, sizes)
        leaves = [tensor.requires_grad_() for tensor in (*inputs, *tables)]
        upstream = [self._random(*input.shape) for input in inputs]
        try:
            found, expected = (
                torch.autograd.grad(outputs or [], leaves, upstream)
                for outputs in (self._call(sample), self._expected(form, sample))
            )
        except (RuntimeError, ValueError):
            return False
        return _agree(found, expected)

    def _dtypes(self, form: Form, sizes: Sequence[int]) -> dict[Any, torch.dtype]:
        found = {}
        for dtype, table_dtype in itertools.product(FLOAT_DTYPES, repeat=2):
            tolerance = max(_TOLERANCE, *(3 * torch.finfo(d).eps for d in (dtype, table_dtype)))
            if form.tables == "complex":
                table_dtype = _COMPLEX.get(table_dtype, torch.complex64)
            inputs, tables = self._sample(form, sizes)
            sample = [x.to(dtype) for x in inputs], [table.to(table_dtype) for table in tables]
            outputs = self._call(sample) or []
            is_right = _agree(outputs, self._expected(form, sample), tolerance)
            if is_right and outputs[0].dtype == outputs[-1].dtype:
                found[dtype, table_dtype] = outputs[0].dtype
        return found

    def _sample(
        self,
        form: Form,
        sizes: Sequence[int],
        table_sizes: Sequence[int] | None = None,
        *,
        width: int = _WIDTH,
        turned: int = _WIDTH,
        scale: float = 1.0,
    ) -> _Sample:
        # Keys may have fewer heads than queries.
        fewer = [size if dim in form.places else 1 + size // 2 for dim, size in enumerate(sizes)]
        inputs = [self._random(*shape, width) * scale for shape in (sizes, fewer)[: self.inputs]]
        rows = [sizes[dim] for dim in form.places] if table_sizes is None else table_sizes
        pairs = self._random(*rows, turned // 2 if form.columns == "pair" else turned, 2)
        if form.tables in ("complex", "stacked"):
            return inputs, [torch.view_as_complex(pairs) if form.tables == "complex" else pairs]
        return inputs, [table.contiguous() for table in pairs.unbind(-1)]

    def _call(self, sample: _Sample) -> list[Tensor] | None:
        """None if it raises, and no outputs if it changes its arguments or returns other things."""
        tensors = [*sample[0], *sample[1]]
        versions = list(map(version, tensors))
        try:
            result = self.function(*tensors, *self.options)
        except Exception:
            return None
        outputs = [result] if self.inputs == 1 else list(result) if type(result) is tuple else []
        is_sound = all(isinstance(output, Tensor) for output in outputs)
        return outputs if is_sound and versions == list(map(version, tensors)) else []

    def _expected(self, form: Form, sample: _Sample) -> list[Tensor]:
        inputs, tables = sample
        angles = form.angles(tuple(tables), inputs[0])
        settings = form.interleaved, form.columns == "feature", False
        return [rotary(input.double(), *angles, *settings) for input in inputs]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)


def _agree(
    found: Sequence[Tensor] | None, expected: Sequence[Tensor], tolerance: float = _TOLERANCE
) -> bool:
    if not found or len(found) != len(expected):
        return False
    return all(
        value.shape == truth.shape and bool((value - truth).norm() <= tolerance * truth.norm())
        for value, truth in zip(found, expected, strict=True)
    )
