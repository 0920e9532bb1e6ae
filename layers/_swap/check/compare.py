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

from fusezoo.layers._swap.attention import torchs_dropout
from fusezoo.layers._swap.check.distance import Results, relative_errors
from fusezoo.layers._swap.check.example import Example
from fusezoo.layers._swap.check.witness import watch_kernels
from fusezoo.layers._swap.errors import SwapError
from fusezoo.layers._swap.loss import Deferring
from fusezoo.layers._swap.products import is_products
from fusezoo.layers._swap.retype import Change, fusions_of
from fusezoo.layers._swap.state import devices_of
from fusezoo.ops._core.native import kernel_calls

# A relative error this small passes outright. A larger one passes only if rounding noise, put into
# the stock model where the swaps are, moves that tensor about as far.
_TOLERANCE = 1e-4
_NOISE_TRIALS = 3
_NOISE_MARGIN = 3.0
_TIMING_ROUNDS = 5
_TIMING_SECONDS = 5.0
_NARROW = (torch.float16, torch.bfloat16)
_NOT_FUSED = "The logits were computed in full: the model uses them for more than a cross-entropy."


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
    _loss_note: str = ""

    def summary(self) -> list[str]:
        gradients = "nothing requires a gradient"
        if self.gradient_error is not None and self.gradient_bound is not None:
            gradients = f"gradients {_agreement(self.gradient_error, self.gradient_bound)}"
        outputs = f"outputs match {_agreement(self.output_error, self.output_bound)}"
        stock, swapped = self.stock_seconds * 1e3, self.swapped_seconds * 1e3
        return [
            f"With dropout off, {outputs} and {gradients}.",
            f"Step time: stock {stock:.2f} ms, swapped {swapped:.2f} ms ({stock / swapped:.2f}x).",
            *([self._loss_note] if self._loss_note else []),
        ]


def _agreement(error: float, bound: float) -> str:
    noise = f", {_NOISE_MARGIN:g} times the stock model's rounding noise"
    return f"to {error:.1e} (bound {bound:.1e}{noise if bound > _TOLERANCE else ''})"


def check_swap(example: Example, changes: list[Change]) -> Check:
    """Takes the changes applied, and leaves them so."""
    fuses_loss = any(map(_fuses_loss, changes))
    if any(isinstance(f, Deferring) for m in example.model.modules() for f in fusions_of(m)):
        example.find_deferred_logits()
    with _reverted(changes):
        expected = _run(example, "before the swap")
    if not any(name.startswith("output") for name in expected):
        raise SwapError("swap: the model's output on example_inputs holds no tensor to compare")
    before = kernel_calls()
    found = _run(example, "once swapped, so the swap was undone")
    kernels = {name for name, _ in kernel_calls() - before}
    bounds = dict.fromkeys(found | expected, _TOLERANCE)
    if fuses_loss:
        bounds |= _allow_wider_losses(example, found, expected)
    errors = relative_errors(found, expected)
    del found
    if any(errors[name] > bounds[name] for name in errors):
        with _reverted(changes):
            bounds = _require_rounding_only(example, changes, expected, errors, bounds)
    ran_kernel = watch_kernels(example, [c for c in changes if not is_products(c.match)])
    ran_loss = any(name.startswith("cross_entropy") for name in kernels)
    # The loss may be taken outside the modules that defer its logits.
    ran_kernel |= {change.name: ran_loss for change in changes if _fuses_loss(change)}
    is_whole = "cross_entropy_backward" in kernels or not ran_loss
    output, gradient = (
        max((name for name in errors if name.startswith(kind)), key=errors.__getitem__, default="")
        for kind in ("output", "gradient")
    )
    return Check(
        errors[output],
        errors.get(gradient),
        ran_kernel,
        *_time(example, changes),
        bounds[output],
        bounds.get(gradient),
        _NOT_FUSED if fuses_loss and is_whole else "",
    )


def _fuses_loss(change: Change) -> bool:
    return any(isinstance(fusion, Deferring) for fusion in change.match.fusions)


def _allow_wider_losses(example: Example, found: Results, expected: Results) -> dict[str, float]:
    """Rounds float32 losses in `found` as stock's are, and bounds what one rounding explains.

    Noise is no measure for a single number: it may happen to cancel.
    """
    dtypes = {parameter.dtype for parameter in example.model.parameters()}
    for device in devices_of(example.model):
        if torch.is_autocast_enabled(device.type):
            dtypes.add(torch.get_autocast_dtype(device.type))
    eps = max((torch.finfo(t).eps for t in dtypes if t.is_floating_point), default=0.0)
    bounds = {}
    for name in found.keys() & expected.keys():
        if name.startswith("output") and name not in example.logits:
            if found[name].dtype == torch.float32 and expected[name].dtype in _NARROW:
                found[name] = found[name].to(expected[name].dtype)
            if found[name].dim() == 0:
                bounds[name] = max(_TOLERANCE, 2 * eps)
    return bounds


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
    with example.isolated(), torchs_dropout(), ExitStack() as stack:
        for module in example.model.modules():
            if isinstance(module, nn.Dropout):
                stack.callback(setattr, module, "p", module.p)
                module.p = 0.0
        try:
            return example.step(reads_logits=True)
        except Exception as error:
            raise SwapError(
                f"swap: the model fails on example_inputs {when}: {type(error).__name__}: {error}"
            ) from error


def _require_rounding_only(
    example: Example,
    changes: list[Change],
    expected: Results,
    errors: dict[str, float],
    allowed: dict[str, float],
) -> dict[str, float]:
    """Measures each tensor's bound, as deep and half-precision models amplify rounding."""
    repeat = relative_errors(_run(example, "when run again"), expected)
    if max(error for name, error in repeat.items() if name.startswith("output")) > 0.05:
        raise SwapError(
            "swap: the stock model gives different outputs each time it runs example_inputs, so "
            "the swap cannot be checked and was undone; try it in eval mode"
        )
    modules = [change.module for change in changes]
    for change in filter(_fuses_loss, changes):
        modules += [change.module.get_submodule(path) for path in change.match.absorbed]
    generator = torch.Generator().manual_seed(0)
    for _ in range(_NOISE_TRIALS):
        with ExitStack() as stack:
            for module in dict.fromkeys(modules):
                stack.enter_context(module.register_forward_hook(_noise_hook(generator)))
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


def _noise_hook(generator: torch.Generator) -> Callable[..., Any]:
    def add_noise(module: nn.Module, args: Any, output: Any) -> Any:
        if type(output) is tuple:  # as an attention's is
            return tuple(add_noise(module, args, item) for item in output)
        if not (isinstance(output, Tensor) and output.is_floating_point()) or output.is_nested:
            return output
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
