"""Compares a model with and without its swaps, on example inputs."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._swap.check.distance import Results, relative_errors
from fusezoo.layers._swap.check.example import Example
from fusezoo.layers._swap.check.witness import watch_kernels
from fusezoo.layers._swap.errors import SwapError
from fusezoo.layers._swap.products import is_products
from fusezoo.layers._swap.retype import Change
from fusezoo.layers._swap.state import devices_of

# A relative error this small passes outright. A larger one passes only if rounding noise, put into
# the stock model where the swaps are, moves that tensor about as far.
_TOLERANCE = 1e-4
_NOISE_TRIALS = 3
_NOISE_MARGIN = 3.0
_TIMING_ROUNDS = 5
_TIMING_SECONDS = 5.0


@dataclass(frozen=True)
class Check:
    """What running the example inputs showed."""

    output_error: float  # the largest relative error of an output
    gradient_error: float | None  # and of a gradient; None if nothing requires one
    ran_kernel: dict[str, bool]  # for each swapped module
    stock_seconds: float  # forward and backward, median
    swapped_seconds: float
    output_bound: float  # what the output with the largest error was allowed
    gradient_bound: float | None

    def summary(self) -> list[str]:
        gradients = "nothing requires a gradient"
        if self.gradient_error is not None and self.gradient_bound is not None:
            gradients = f"gradients {_agreement(self.gradient_error, self.gradient_bound)}"
        outputs = f"outputs match {_agreement(self.output_error, self.output_bound)}"
        stock, swapped = self.stock_seconds * 1e3, self.swapped_seconds * 1e3
        return [
            f"With dropout off, {outputs} and {gradients}.",
            f"Step time: stock {stock:.2f} ms, swapped {swapped:.2f} ms ({stock / swapped:.2f}x).",
        ]


def _agreement(error: float, bound: float) -> str:
    noise = f", {_NOISE_MARGIN:g} times the stock model's rounding noise"
    return f"to {error:.1e} (bound {bound:.1e}{noise if bound > _TOLERANCE else ''})"


def check_swap(example: Example, changes: list[Change]) -> Check:
    """Takes the changes applied, and leaves them so."""
    with _reverted(changes):
        expected = _run(example, "before the swap")
    if not any(name.startswith("output") for name in expected):
        raise SwapError("swap: the model's output on example_inputs holds no tensor to compare")
    errors = relative_errors(_run(example, "once swapped, so the swap was undone"), expected)
    bounds = dict.fromkeys(errors, _TOLERANCE)
    if max(errors.values()) > _TOLERANCE:
        with _reverted(changes):
            bounds = _require_rounding_only(example, changes, expected, errors)
    output, gradient = (
        max((name for name in errors if name.startswith(kind)), key=errors.__getitem__, default="")
        for kind in ("output", "gradient")
    )
    return Check(
        errors[output],
        errors.get(gradient),
        watch_kernels(example, [change for change in changes if not is_products(change.match)]),
        *_time(example, changes),
        bounds[output],
        bounds.get(gradient),
    )


@contextmanager
def _reverted(changes: list[Change]) -> Iterator[None]:
    try:
        for change in reversed(changes):
            change.revert()
        yield
    finally:
        for change in changes:
            change.apply()


def _run(example: Example, when: str) -> Results:
    """One step in the model's own mode, from the same random state, with nn.Dropout off."""
    with example.isolated(), ExitStack() as stack:
        for module in example.model.modules():
            if isinstance(module, nn.Dropout):
                stack.callback(setattr, module, "p", module.p)
                module.p = 0.0
        try:
            return example.step()
        except Exception as error:
            raise SwapError(
                f"swap: the model fails on example_inputs {when}: {type(error).__name__}: {error}"
            ) from error


def _require_rounding_only(
    example: Example, changes: list[Change], expected: Results, errors: dict[str, float]
) -> dict[str, float]:
    """Measures each tensor's bound, as deep and half-precision models amplify rounding."""
    repeat = relative_errors(_run(example, "when run again"), expected)
    if max(error for name, error in repeat.items() if name.startswith("output")) > 0.05:
        raise SwapError(
            "swap: the stock model gives different outputs each time it runs example_inputs, so "
            "the swap cannot be checked and was undone; try it in eval mode"
        )
    allowed = dict.fromkeys(errors, _TOLERANCE)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_NOISE_TRIALS):
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(change.module.register_forward_hook(_noise_hook(generator)))
            for name, noise in relative_errors(
                _run(example, "with rounding noise"), expected
            ).items():
                if name in allowed and math.isfinite(noise):
                    allowed[name] = max(allowed[name], _NOISE_MARGIN * noise)
        failures = [name for name in errors if errors[name] > allowed[name]]
        if not failures:
            return allowed
    details = [
        f"{name} is off by {errors[name]:.2g} of its size (rounding explains {allowed[name]:.2g})"
        if math.isfinite(errors[name])
        else f"{name} is missing, not finite, or of another shape or dtype"
        for name in failures[:3]
    ]
    raise SwapError(
        f"swap: the swapped model does not match the stock one, so the swap was undone. "
        f"{len(failures)} of {len(errors)} tensors differ: {'; '.join(details)}"
    )


def _noise_hook(generator: torch.Generator) -> Callable[..., Tensor | None]:
    def add_noise(module: nn.Module, args: Any, output: Any) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.is_floating_point()) or output.is_nested:
            return None
        device = output.device.type
        dtypes = [output.dtype]
        if torch.is_autocast_enabled(device):
            dtypes.append(torch.get_autocast_dtype(device))
        size = max(1e-6, *(torch.finfo(dtype).eps / 2 for dtype in dtypes))
        noise = torch.randn(output.shape, generator=generator, device="cpu")
        return output + output * (size * noise).to(output)

    return add_noise


def _time(example: Example, changes: list[Change]) -> tuple[float, float]:
    """Takes turns, so that a change in the machine's load falls on both alike."""
    accelerators = [device for device in devices_of(example.model) if device.type != "cpu"]

    def clock() -> float:
        for device in accelerators:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def time_step() -> float:
        with example.isolated():
            start = clock()
            example.step()
            return clock() - start

    stock: list[float] = []
    swapped: list[float] = []
    while len(stock) < _TIMING_ROUNDS and sum(stock + swapped) < _TIMING_SECONDS:
        with _reverted(changes):
            stock.append(time_step())
        swapped.append(time_step())
    return statistics.median(stock), statistics.median(swapped)
