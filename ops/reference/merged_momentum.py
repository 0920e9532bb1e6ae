"""The momentum update of one tensor."""

from collections.abc import Sequence

from torch import Tensor


def momentum_step(
    weight: Tensor,
    grad: Tensor,
    states: Sequence[Tensor],
    lr: float | Tensor,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    step = grad + weight_decay * weight if weight_decay != 0 else grad
    if states:
        states = [velocity := momentum * states[0] + (1 - dampening) * step]
        step = step + momentum * velocity if nesterov else velocity
    return weight - lr * step, states
