"""Reads a parameter group: its checked options, and the parameters that have gradients."""

import math
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from fusezoo.ops._multi_tensor.checks import finite, non_negative

Group = dict[str, Any]


class Work(NamedTuple):
    """What a step has to do for one group."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    lrs: list[float] | Tensor
    weight_decay: float
    rescale_grad: float  # negated to maximize
    max_grad_norm: float | None
    settings: tuple[Any, ...]

    def only(self, chosen: list[bool]) -> "Work":
        params, grads = compress(self.params, chosen), compress(self.grads, chosen)
        return self._replace(params=list(params), grads=list(grads))


def rate(group: Group, name: str) -> float:
    """An option that is negative only if a scheduler says so, as OneCycleLR does at its end."""
    return (finite if "initial_lr" in group else non_negative)(name, group[name])


def collect(group: Group, settings: tuple[Any, ...]) -> Work:
    params = group["params"]
    grads = [grad for param in params if (grad := param.grad) is not None]
    if len(grads) != len(params):
        params = [param for param in params if param.grad is not None]

    limit = group["max_grad_norm"]
    if limit is not None:
        limit = math.inf if limit == math.inf else finite("max_grad_norm", limit)
        if limit <= 0:
            raise ValueError(f"max_grad_norm must be positive or None, got {limit}")
    rescale = finite("rescale_grad", group["rescale_grad"]) * (-1 if group["maximize"] else 1)
    lr = group["lr"]
    stays_on_device = isinstance(lr, Tensor) and not lr.is_cpu and lr.numel() == 1
    lrs = lr.reshape(1) if stays_on_device else [rate(group, "lr")]
    return Work(group, params, grads, lrs, rate(group, "weight_decay"), rescale, limit, settings)
