"""The AdamW update of one tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def adamw_step(
    weight: Tensor,
    grad: Tensor,
    states: Sequence[Tensor],
    lr: float | Tensor,
    weight_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
    steps: Tensor,
) -> tuple[Tensor, Sequence[Tensor]]:
    """`steps` counts this one too. A third state is AMSGrad's largest second moment."""
    mean = beta1 * states[0] + (1 - beta1) * grad
    square = beta2 * states[1] + (1 - beta2) * grad * grad
    states = [mean, square, *(torch.maximum(largest, square) for largest in states[2:])]

    root = _correction(beta2, steps).sqrt()
    step_size = (lr * root / _correction(beta1, steps)).to(weight.dtype)
    change = step_size * (mean / (states[-1].sqrt() + (eps * root).to(weight.dtype)))
    if weight_decay != 0:
        change = change + lr * weight_decay * weight.where(weight.isfinite(), 0)
    return weight - change, states


def _correction(beta: float, steps: Tensor) -> Tensor:
    """1 - beta^steps, without the cancellation, which matters where there is no float64."""
    return -torch.expm1(steps * (math.log(beta) if beta else -math.inf))
