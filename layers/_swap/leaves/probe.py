"""Recognises norms and activations by what they compute."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Match
from fusezoo.layers._swap.leaves.formulas import Gelu, Leaf, Norm, Silu
from fusezoo.layers._swap.leaves.reads import assumptions_of
from fusezoo.layers._swap.leaves.replica import ProbeRejectedError, Replica, tensor_shapes
from fusezoo.layers._swap.retype import stock_of
from fusezoo.layers._swap.source import Code
from fusezoo.layers._swap.state import probing

# Float32 rounding stays under 1e-6. An unbiased variance is off by 1 / (2 * width), which these
# bounds expose up to a width of 100,000.
_OUTPUT_TOLERANCE = 4e-6
_GRADIENT_TOLERANCE = 4e-5
_MAX_ROW_SIZE = 2**18
_MAX_TENSORS = 3
_LEADING_SHAPES = [(5,), (2, 3), (2, 1, 3), (1, 2, 3, 1)]
_FREE_WIDTHS = [(24,), (37,)]
NO_FORMULA = "its output is not that of a layer norm, an RMS norm or a GELU"
# A match or the reason for none, for each set of assumptions and tensor shapes.
_FINDINGS: dict[tuple[Any, ...], Match | str] = {}


def match_by_probing(module: nn.Module) -> Match:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UnsuitableError("it is lazy and has not run yet")
    if len(inspect.signature(stock_of(module).forward).parameters) != 2:
        raise UnsuitableError("its forward does not take exactly one input")
    shapes = tensor_shapes(module)
    row_shape = _row_shape(module, shapes)
    try:
        assumptions = assumptions_of(module, shapes)
        key = (assumptions, row_shape, *shapes)
        if key not in _FINDINGS:
            _FINDINGS[key] = _probe(module, list(shapes), row_shape, assumptions)
    except UnsuitableError:
        raise
    except Exception as error:  # the module's own code, such as a custom backward
        raise UnsuitableError(f"probing it raised {type(error).__name__}: {error}") from error
    if isinstance(finding := _FINDINGS[key], str):
        raise UnsuitableError(finding)
    return finding


def _probe(
    module: nn.Module, names: list[str], shape: tuple[int, ...], assumptions: Code
) -> Match | str:
    with probing(), torch.enable_grad():
        try:
            probe = _Probe(module, names, shape, assumptions)
            leaf = next((leaf for leaf in probe.candidates() if probe.fits(leaf)), None)
            if leaf is None:
                return NO_FORMULA
            probe.verify(leaf)
            leaf = dataclasses.replace(leaf, keeps_strides=probe.keeps_strides())
            rounds_once = probe.rounds_once(leaf)
        except UnsuitableError as reason:
            return str(reason)
    note = "" if rounds_once else "; rounding order differs (fused rounds once)"
    return Match((leaf,), leaf.describe() + note)


def _row_shape(module: nn.Module, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    if not shapes:
        declared = getattr(module, "normalized_shape", ())
        declared = (declared,) if isinstance(declared, int) else declared
        return tuple(declared) if isinstance(declared, tuple | list) else ()
    shape, *others = set(shapes.values())
    if others or len(shapes) > _MAX_TENSORS or min(shape, default=0) < 2:
        raise UnsuitableError("its tensors are not a weight and a bias for each feature")
    if math.prod(shape) > _MAX_ROW_SIZE:
        raise UnsuitableError("its weight is too large to probe")
    return shape


def _error(actual: Tensor, expected: Tensor) -> float:
    error = (actual.double() - expected).norm() / expected.double().norm().clamp_min(1e-300)
    return float(error.detach().nan_to_num(nan=math.inf))


class _Probe:
    """One module under examination. The yardstick is the candidate formula in float64."""

    def __init__(
        self, module: nn.Module, names: list[str], shape: tuple[int, ...], assumptions: Code
    ) -> None:
        self.replica = Replica(module)
        self.names = names
        self.shape = shape
        self.rows = [shape] if shape else _FREE_WIDTHS
        self.assumptions = assumptions
        self.generator = torch.Generator().manual_seed(0)

    def candidates(self) -> Iterator[Leaf]:
        if not self.shape:
            yield from (Gelu(self.assumptions, False, form) for form in ("none", "tanh"))
            yield Silu(self.assumptions, False)
        roles = [(None, None), *itertools.permutations([*self.names, None], 2)]
        for kind, (weight, bias) in itertools.product(("rms", "layer"), roles):
            for offset in (0.0, 1.0) if weight else (0.0,):
                norm = Norm(self.assumptions, False, kind, self.shape, 0.0, weight, bias, offset)
                eps = self._measure_eps(norm)
                if 0 <= eps < 1:
                    yield dataclasses.replace(norm, eps=eps)

    def _measure_eps(self, norm: Norm) -> float:
        """Solves y = x / sqrt(variance + eps) at a tiny x, as many classes hard-code their eps."""
        input = self._random(1, *self.rows[0]).float() * 2.0**-40
        values = {
            name: float(name == norm.weight) * (1 - norm.weight_offset) for name in self.names
        }
        tensors = {name: input.new_full(self.shape, value) for name, value in values.items()}
        output = self.replica(input, tensors).double()
        centred = input.double() - (input.double().mean() if norm.formula == "layer" else 0.0)
        eps = float((centred.norm() / output.norm()).square() - centred.square().mean())
        if abs(eps) < 1e-28:
            return 0.0
        declared = (value for value in self.assumptions.objects if isinstance(value, float))
        return next(
            (v for v in declared if math.isclose(v, eps, rel_tol=1e-5)), float(f"{eps:.6g}")
        )

    def fits(self, leaf: Leaf) -> bool:
        stock, exact, _ = self._run(leaf, (2, 3, *self.rows[0]))
        return _error(stock, exact) <= _OUTPUT_TOLERANCE

    def verify(self, leaf: Leaf) -> None:
        # A variance near eps tells where in the formula eps stands.
        small = math.sqrt(leaf.eps) if isinstance(leaf, Norm) and leaf.eps else 1e-3
        for row, leading in itertools.product(self.rows, _LEADING_SHAPES):
            self._verify_with_gradients(leaf, (*leading, *row), 1.0)
        for training, scale in itertools.product((False, True), (small, 4.0, 1e3)):
            self.replica.module.training = training
            self._verify_with_gradients(leaf, (2, 3, *self.rows[0]), scale)
        self._verify_dtype(leaf, torch.float64, (small, 1.0), _OUTPUT_TOLERANCE)
        for dtype in (torch.bfloat16, torch.float16):
            self._verify_dtype(leaf, dtype, (0.05, 1.0), 3 * torch.finfo(dtype).eps)
        self._verify_indifference_to_sizes()

    def _verify_with_gradients(self, leaf: Leaf, shape: tuple[int, ...], scale: float) -> None:
        stock, exact, inputs = self._run(leaf, shape, scale)
        if _error(stock, exact) > _OUTPUT_TOLERANCE:
            raise UnsuitableError(f"it differs from {leaf.describe()} on input of shape {shape}")
        if not stock.requires_grad:
            raise UnsuitableError("it passes no gradient")
        upstream = self._random(*shape)
        gradients = (
            torch.autograd.grad(output, inputs, upstream.to(output.dtype), materialize_grads=True)
            for output in (stock, exact)
        )
        if any(_error(*pair) > _GRADIENT_TOLERANCE for pair in zip(*gradients, strict=True)):
            raise UnsuitableError(f"its gradients differ from those of {leaf.describe()}")

    def _verify_dtype(
        self, leaf: Leaf, dtype: torch.dtype, scales: tuple[float, ...], tolerance: float
    ) -> None:
        for scale in scales:
            try:
                stock, exact, _ = self._run(leaf, (2, 3, *self.rows[0]), scale, dtype)
            except ProbeRejectedError:
                return  # the swapped module asks the stock forward first, and so raises too
            if _error(stock, exact) > tolerance:
                raise UnsuitableError(f"it differs from {leaf.describe()} in {dtype}")

    def _verify_indifference_to_sizes(self) -> None:
        """Catches a norm that goes channels-first when dimension 1 is as wide as its weight."""
        if not self.replica.has_read_sizes:
            return
        row = self.rows[0]
        tensors = {name: torch.empty(row, device="meta") for name in self.names}
        for rank in (1, 2, 3):
            calls = []
            for size in (row[0] + 1, row[0]):
                self.replica(torch.empty(*[size] * rank, *row, device="meta"), tensors)
                calls.append(self.replica.calls)
            if calls[0] != calls[1]:
                raise UnsuitableError("what it computes depends on its input's shape")

    def keeps_strides(self) -> bool:
        input = self._random(2, 3, *self.rows[0]).float().transpose(0, 1)
        tensors = {name: input.new_ones(self.shape) for name in self.names}
        return not self.replica(input, tensors).is_contiguous()

    def rounds_once(self, leaf: Leaf) -> bool:
        try:
            stock, exact, _ = self._run(leaf, (4, 8, *self.rows[0]), 1.0, torch.bfloat16)
        except ProbeRejectedError:
            return True
        return float((stock.bfloat16() != exact.bfloat16()).float().mean()) < 0.02

    def _run(
        self,
        leaf: Leaf,
        shape: tuple[int, ...],
        scale: float = 1.0,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The module's output, the formula's, and the random tensors that both came from."""
        input = ((self._random(*shape) + 0.5) * scale).to(dtype).requires_grad_()
        tensors = {n: self._random(*self.shape).to(dtype).requires_grad_() for n in self.names}
        stock = self.replica(input, tensors)
        operands = (
            None if t is None else t.double() for t in leaf.tensors(self.replica.module) or ()
        )
        return stock, leaf.compute(input.double(), *operands), [input, *tensors.values()]

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)
