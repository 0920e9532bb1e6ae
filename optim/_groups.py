"""Reads a parameter group: its checked options, and the parameters that have gradients."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusezoo.ops._multi_tensor.checks import finite, non_negative
from fusezoo.ops._multi_tensor.rounding import first_stream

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
    noise_streams: Sequence[int] = ()  # one for each parameter, under stochastic rounding

    def only(self, chosen: list[bool]) -> "Work":
        params, grads = compress(self.params, chosen), compress(self.grads, chosen)
        streams = list(compress(self.noise_streams, chosen))
        return self._replace(params=list(params), grads=list(grads), noise_streams=streams)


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


def check_rounding(group: Group, params: Iterable[Tensor]) -> None:
    """Raise if `params` cannot be rounded stochastically under the group's other options."""
    if group["master_weights"]:
        raise ValueError(
            "stochastic_rounding takes the place of master weights: also pass master_weights=False"
        )
    if not isinstance(seed := group["seed"], Integral) or isinstance(seed, bool):
        raise TypeError(f"seed must be an int, got {type(seed).__name__}")
    if torch.float16 in [param.dtype for param in params]:
        raise ValueError(
            "stochastic_rounding needs bfloat16 parameters, got float16, which has too little "
            "range for the moments: keep master_weights=True for those"
        )


def with_noise(work: Work, earlier: int) -> Work:
    """Gives each parameter the stream of its number in the state dict: `earlier` for the first."""
    check_rounding(work.group, work.params)
    first, params = first_stream(int(work.group["seed"])) + earlier, work.group["params"]
    streams = list(range(first, first + len(params)))
    if len(params) != len(work.params):
        streams = list(compress(streams, (param.grad is not None for param in params)))
    return work._replace(noise_streams=streams)
