"""SGD with momentum over many tensors in one call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusezoo.ops._momentum_checks import finite, non_negative
from fusezoo.ops._momentum_update import Batch, update_
from fusezoo.ops.reference.merged_momentum import Rule

_Rates = float | Tensor | Sequence[float | Tensor]


@torch.no_grad()
def merged_momentum_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    velocities: Sequence[Tensor],
    lr: _Rates,
    *,
    momentum: float = 0.9,
    nesterov: bool = False,
    weight_decay: _Rates = 0.0,
    rescale_grad: float = 1.0,
    master_params: Sequence[Tensor | None] | None = None,
) -> None:
    """Update `params`, `velocities` and `master_params` in place."""
    masters = {i: master for i, master in enumerate(master_params or ()) if master is not None}
    lrs = _one_or_each("lr", lr, len(params))
    decays = _one_or_each("weight_decay", weight_decay, len(params))
    rule = Rule(non_negative("momentum", momentum), nesterov, finite("rescale_grad", rescale_grad))
    update_(Batch(params, grads, velocities, masters, lrs, decays), rule)


def _one_or_each(name: str, given: _Rates, count: int) -> list[float]:
    values = given.flatten().tolist() if isinstance(given, Tensor) else given
    if not isinstance(values, Sequence):
        return [non_negative(name, values)]
    if len(values) not in (1, count):
        raise ValueError(f"{name} must hold 1 value or {count}, one a tensor, got {len(values)}")
    return [non_negative(name, value) for value in values]
