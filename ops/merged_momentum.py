"""SGD with momentum over many tensors in one call."""

from collections.abc import Iterable, Sequence
from types import NoneType
from typing import TypeVar

import torch
from torch import Tensor

from fusezoo.ops._core.private import is_exporting
from fusezoo.ops._core.schemas import define
from fusezoo.ops._multi_tensor.batch import Batch, Rule, Step
from fusezoo.ops._multi_tensor.checks import finite, non_negative
from fusezoo.ops._multi_tensor.kernels import define_update
from fusezoo.ops._multi_tensor.update import update_
from fusezoo.ops.reference.merged_momentum import momentum_step

_Item = TypeVar("_Item")
_Rates = float | Tensor | Sequence[float | Tensor]

_kernel = define_update("try_merged_momentum_", "float momentum, float dampening, bool nesterov")
MOMENTUM = Rule(_kernel, momentum_step, ("velocities",))


@torch.no_grad()
def merged_momentum_(
    params: Iterable[Tensor],
    grads: Iterable[Tensor],
    velocities: Iterable[Tensor],
    lr: _Rates,
    *,
    momentum: float = 0.9,
    nesterov: bool = False,
    weight_decay: _Rates = 0.0,
    rescale_grad: float = 1.0,
    master_params: Iterable[Tensor | None] | None = None,
) -> None:
    """Take one momentum step, in place in `params`, `velocities` and `master_params`.

    With p the master where there is one, and the parameter elsewhere::

        g = grad * rescale_grad + weight_decay * p
        v = momentum * v + g
        p -= lr * (g + momentum * v if nesterov else v)

    A parameter with a master is then set to that master, rounded. The lists match in length and in
    shapes, and `master_params` may hold None. Velocities and masters may be on the CPU while their
    parameter is not. `lr` and `weight_decay` hold one value, or one for each parameter; a tensor
    `lr` is read on its own device. Like an optimizer's step, this is not recorded by autograd.
    """
    params = _listed("params", params, None)
    grads = _listed("grads", grads, len(params))
    velocities = _listed("velocities", velocities, len(params))
    masters = {}
    if master_params is not None:
        listed = _listed("master_params", master_params, len(params), (Tensor, NoneType))
        masters = {index: master for index, master in enumerate(listed) if master is not None}

    lrs = _one_or_each("lr", lr, len(params))
    decays = _on_host("weight_decay", _one_or_each("weight_decay", weight_decay, len(params)))
    # A compiler sees one opaque op, whose body can then look at the real strides and pointers.
    is_traced = torch.compiler.is_compiling() and not is_exporting()
    (_merged_momentum_ if is_traced else _run)(
        params,
        grads,
        velocities,
        list(masters.values()),
        list(masters),
        [] if isinstance(lrs, Tensor) else lrs,
        lrs if isinstance(lrs, Tensor) else None,
        decays,
        non_negative("momentum", momentum),
        bool(nesterov),
        finite("rescale_grad", rescale_grad),
    )


def _run(
    params: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    masters: list[Tensor],
    master_owners: list[int],
    lrs: list[float],
    lr_tensor: Tensor | None,
    weight_decays: list[float],
    momentum: float,
    nesterov: bool,
    rescale_grad: float,
) -> None:
    rates: list[float] | Tensor = lrs
    if lr_tensor is not None:
        rates = _on_host("lr", lr_tensor) if lr_tensor.is_cpu else lr_tensor
    by_owner = dict(zip(master_owners, masters, strict=True))
    batch = Batch(params, grads, velocities, by_owner, rates, weight_decays)
    update_(batch, Step(MOMENTUM, (momentum, 0.0, nesterov), rescale_grad))


_merged_momentum_ = define(
    "merged_momentum_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] velocities, "
    "Tensor(c!)[] masters, int[] master_owners, float[] lrs, Tensor? lr_tensor, "
    "float[] weight_decays, float momentum, bool nesterov, float rescale_grad) -> ()",
    lambda *_: None,
    torch.no_grad()(_run),
)


def _listed(
    name: str, given: Iterable[_Item], count: int | None, kinds: tuple[type, ...] = (Tensor,)
) -> list[_Item]:
    if isinstance(given, Tensor) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list of tensors, got {type(given).__name__}")
    items = list(given)
    if count is not None and len(items) != count:
        raise ValueError(f"{name} must have as many entries as params, {count}, got {len(items)}")
    for index, item in enumerate(items):
        if not isinstance(item, kinds):
            raise TypeError(f"{name}[{index}] must be a tensor, got {type(item).__name__}")
    return items


def _one_or_each(name: str, given: _Rates, count: int) -> list[float] | Tensor:
    """Checked numbers, or a flat tensor whose values have not been looked at."""
    rates: list[float] | Tensor
    is_scalar_array = getattr(given, "ndim", None) == 0
    if isinstance(given, Tensor):
        rates = given.flatten()
    elif isinstance(given, str) or not isinstance(given, Iterable) or is_scalar_array:
        rates = [non_negative(name, given)]
    elif given_tensors := [rate for rate in given if isinstance(rate, Tensor)]:
        rates = torch.cat([_as_tensor(name, rate, given_tensors[0].device) for rate in given])
    else:
        rates = [non_negative(name, rate) for rate in given]
    if len(rates) not in (1, count):
        raise ValueError(f"{name} must hold 1 value or {count}, one a tensor, got {len(rates)}")
    return rates


def _as_tensor(name: str, rate: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(rate, Tensor):
        return rate.flatten().to(device)
    return torch.full((1,), non_negative(name, rate), dtype=torch.float64, device=device)


def _on_host(name: str, rates: list[float] | Tensor) -> list[float]:
    if isinstance(rates, Tensor):
        return [non_negative(name, rate) for rate in rates.tolist()]
    return rates
