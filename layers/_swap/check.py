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

from fusezoo.layers._swap.errors import SwapError
from fusezoo.layers._swap.example import Example
from fusezoo.layers._swap.joins import Transparent
from fusezoo.layers._swap.retype import Change
from fusezoo.layers._swap.state import devices_of
from fusezoo.ops._core.native import kernel_calls

# A relative error this small passes outright. A larger one passes only if rounding noise, put into
# the stock model where the swaps are, moves that tensor about as far.
_TOLERANCE = 1e-4
_NOISE_TRIALS = 3
_NOISE_MARGIN = 3.0
_TIMING_ROUNDS = 5
_TIMING_SECONDS = 5.0

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Check:
    """What running the example inputs showed."""

    output_error: float  # the largest relative error of an output
    gradient_error: float | None  # and of a gradient; None if nothing requires one
    ran_kernel: dict[str, bool]  # for each swapped module
    stock_seconds: float  # forward and backward, median
    swapped_seconds: float


def check_swap(example: Example, changes: list[Change]) -> Check:
    """Takes the changes applied, and leaves them so."""
    with _reverted(changes):
        expected = _run(example, "before the swap")
    if not any(name.startswith("output") for name in expected):
        raise SwapError("swap: the model's output on example_inputs holds no tensor to compare")
    errors = _errors(_run(example, "once swapped, so the swap was undone"), expected)
    if max(errors.values()) > _TOLERANCE:
        with _reverted(changes):
            _require_rounding_only(example, changes, expected, errors)
    gradient_errors = [error for name, error in errors.items() if name.startswith("gradient")]
    return Check(
        max(error for name, error in errors.items() if name.startswith("output")),
        max(gradient_errors, default=None),
        _watch_kernels(example, changes),
        *_time(example, changes),
    )


@contextmanager
def _reverted(changes: list[Change]) -> Iterator[None]:
    try:
        for change in changes:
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


def _errors(actual: Results, expected: Results) -> dict[str, float]:
    # Some gradients are zero in exact arithmetic (an attention's key bias) and pure noise in
    # floats, so each is measured against at least a small share of the typical gradient.
    sizes = [_rms(_finite(t)) for name, t in expected.items() if name.startswith("gradient")]
    floor = 1e-2 * statistics.median(sizes) if sizes else 0.0
    return {
        name: _error(actual.get(name), expected.get(name), floor * name.startswith("gradient"))
        for name in expected | actual
    }


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None or _form(actual) != _form(expected):
        return math.inf
    actual, expected = _dense(actual), _dense(expected)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = _rms(torch.where(same, 0, actual - expected))
    if not math.isfinite(difference):
        return math.inf
    return difference / max(_rms(_finite(expected)), floor, 1e-30)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float32))


def _finite(tensor: Tensor) -> Tensor:
    return _dense(tensor).nan_to_num(0.0, 0.0, 0.0)


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(max(tensor.numel(), 1))


def _require_rounding_only(
    example: Example, changes: list[Change], expected: Results, errors: dict[str, float]
) -> None:
    """Deep and half-precision models amplify rounding, so the bound is measured, not guessed."""
    repeat = _errors(_run(example, "when run again"), expected)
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
            for name, noise in _errors(_run(example, "with rounding noise"), expected).items():
                if name in allowed and math.isfinite(noise):
                    allowed[name] = max(allowed[name], _NOISE_MARGIN * noise)
        failures = [name for name in errors if errors[name] > allowed[name]]
        if not failures:
            return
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


class _Witness(Transparent):
    """Counts the kernels that a forward runs itself. Hooks would switch off the joined kernels."""

    def __init__(self, module: nn.Module, callers: list["_Witness"]) -> None:
        self.forward = module.forward
        self.callers = callers
        self.called = False
        self.kernels = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        self.callers.append(self)
        start = kernel_calls().total()
        try:
            return self.forward(*args, **kwargs)
        finally:
            count = kernel_calls().total() - start
            self.kernels += count
            self.callers.pop()
            if self.callers:
                self.callers[-1].kernels -= count


def _watch_kernels(example: Example, changes: list[Change]) -> dict[str, bool]:
    callers: list[_Witness] = []
    witnesses = {change.module: _Witness(change.module, callers) for change in changes}
    with example.isolated(), torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        for module, witness in witnesses.items():
            vars(module)["forward"] = witness
            stack.callback(vars(module).pop, "forward")
        example.step()
    ran = {module: witness.kernels > 0 for module, witness in witnesses.items()}
    for block in (change for change in changes if ran[change.module]):
        inside = dict(block.module.named_modules(remove_duplicate=False))
        for module in (inside[path] for path in block.match.absorbed if path in inside):
            if module in witnesses and not witnesses[module].called:
                ran[module] = True
    return {change.name: ran[change.module] for change in changes}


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
