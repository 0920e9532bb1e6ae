"""Checks gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusezoo.autograd.backward import backpropagate
from fusezoo.autograd.graph import Array, recording
from fusezoo.autograd.tensor import Operand, Tensor

# How many roundings' worth of error each value in the graph may carry.
_ROUNDINGS = 16


def gradcheck(
    function: Callable[..., Tensor],
    inputs: Tensor | Array | Sequence[Operand],
    *,
    eps: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 0.0,
    raise_exception: bool = True,
) -> bool:
    """Compares the whole Jacobian of `function(*inputs)` with central differences, in float64.

    Beyond `rtol` and `atol` it allows for the error of the differences themselves, which it
    estimates, so a function's scale does not matter. A mismatch raises AssertionError, or returns
    False without `raise_exception`. Tensors with `requires_grad=False` are passed on unchecked.
    """
    arguments = [
        x if isinstance(x, Tensor) and not x.requires_grad else Tensor(x, dtype=np.float64)
        for x in (inputs if isinstance(inputs, Sequence) else [inputs])
    ]
    if not any(argument.requires_grad for argument in arguments):
        raise ValueError("gradcheck: no input requires a gradient, so there is nothing to check")
    with recording(True):
        output = function(*arguments)
    if not isinstance(output, Tensor):
        raise TypeError(f"gradcheck: function gave a {type(output).__name__}, expected a Tensor")
    jacobians, rounding = _backpropagated_jacobians(output, arguments)

    for position, jacobian in jacobians.items():
        for element in np.ndindex(arguments[position].shape):
            step = eps * max(1.0, abs(float(arguments[position].numpy()[element])))
            numerical = _central_difference(function, arguments, position, element, step)
            coarser = _central_difference(function, arguments, position, element, 2 * step)
            tolerance = atol + rtol * abs(numerical) + rounding / step + abs(coarser - numerical)
            analytic = jacobian[(..., *element)]
            wrong = ~(abs(analytic - numerical) <= tolerance)
            if not wrong.any():
                continue
            if not raise_exception:
                return False
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"gradcheck: d output{list(at)} / d input {position}{list(element)} is "
                f"{analytic[at]:.9g} by backward, but {numerical[at]:.9g} by finite differences"
            )
    return True


def _backpropagated_jacobians(
    output: Tensor, arguments: list[Tensor]
) -> tuple[dict[int, Array], Array]:
    """The Jacobian for each checked argument, and a bound on the output's rounding error."""
    jacobians = {
        position: np.zeros(output.shape + argument.shape)
        for position, argument in enumerate(arguments)
        if argument.requires_grad
    }
    rounding = np.zeros(output.shape)
    for element in np.ndindex(output.shape):
        seed = np.zeros(output.shape)
        seed[element] = 1
        with recording(False):
            gradients = backpropagate(output, Tensor(seed, requires_grad=False))
        for position, jacobian in jacobians.items():
            if arguments[position] in gradients:
                jacobian[element] = gradients[arguments[position]].numpy()
        # Rounding a value by one part in 2**52 moves the output by value * gradient times that.
        for node, gradient in gradients.items():
            with np.errstate(invalid="ignore"):
                effect = abs(node.numpy() * gradient.numpy())
            rounding[element] += effect[np.isfinite(effect)].sum()
    return jacobians, rounding * _ROUNDINGS * np.finfo(np.float64).eps


def _central_difference(
    function: Callable[..., Tensor],
    arguments: list[Tensor],
    position: int,
    element: tuple[int, ...],
    step: float,
) -> Array:
    def moved_by(offset: float) -> Array:
        moved = arguments[position].numpy()
        moved[element] += offset
        # The function may itself call backward, so every evaluation gets fresh leaves.
        fresh = [Tensor(x, requires_grad=x.requires_grad) for x in arguments]
        fresh[position] = Tensor(moved)
        with recording(True):
            return function(*fresh).numpy()

    return np.asarray((moved_by(step) - moved_by(-step)) / (2 * step))
