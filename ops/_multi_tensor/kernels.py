"""The compiled ops over lists of tensors, which check their tensors themselves.

Looking at each of a thousand tensors in Python takes longer than updating them. So an op is offered
the whole list, and declines it, having written nothing, if there is anything in it that it cannot
take: a second device, a layout or dtype that does not match, or overlapping memory.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusezoo.ops._core.paths import use_kernel
from fusezoo.ops._multi_tensor.batch import Batch, Step

_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


def _define(name: str, arguments: str) -> Callable[..., bool]:
    torch.library.define(f"fusezoo::{name}", f"({arguments}) -> bool")
    # One sparse tensor, or one on a device with no kernel, sends the whole call to these.
    for key in ("CompositeExplicitAutograd", "Functionalize"):
        torch.library.impl(f"fusezoo::{name}", key, lambda *_: False)
    op: Callable[..., bool] = getattr(torch.ops.fusezoo, name).default
    return op


_try_gradient_norm_ = _define("try_gradient_norm_", "Tensor(a!) norm, Tensor[] grads")


def define_update(name: str, settings: str) -> Callable[..., bool]:
    """Declares the kernel of a Rule, given the part of the schema that is its own."""
    return _define(
        name,
        "Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] states, Tensor(c!)[] masters, "
        "int[] master_owners, Tensor(d!)[] counters, int[] noise_streams, "
        "float[] lrs, Tensor? device_lrs, float[] weight_decays, "
        "bool follow_params, float rescale_grad, float max_grad_norm, Tensor? grad_norm, "
        f"Tensor? grad_scale, Tensor? found_inf, {settings}",
    )


def _use_kernel(tensors: Sequence[Tensor]) -> bool:
    # State may be anything: setting a velocity to None is how users of SGD reset it.
    return bool(tensors) and use_kernel(tensors[0]) and _PLAIN_TYPES.issuperset(map(type, tensors))


def try_update_(batch: Batch, step: Step) -> bool:
    """Update the whole batch in one kernel call, or do nothing and return False."""
    params, grads, states, masters, lrs, weight_decays, counters, noise_streams = batch
    written = batch.written()
    if not _use_kernel([*written, *grads]):
        return False
    device = params[0].device
    done = step.rule.kernel(
        params,
        grads,
        states,
        list(masters.values()),
        list(masters),
        counters,
        noise_streams,
        () if isinstance(lrs, Tensor) else lrs,
        lrs.to(device, torch.float64) if isinstance(lrs, Tensor) else None,
        weight_decays,
        step.follow_params,
        step.rescale_grad,
        step.max_grad_norm,
        None if step.grad_norm is None else step.grad_norm.to(device, torch.float64),
        None if step.grad_scale is None else step.grad_scale.to(device, torch.float32),
        None if step.found_inf is None else step.found_inf.to(device, torch.float32),
        *step.settings,
    )
    if done:
        increment_version(written)
    return done


def try_norm(tensors: Sequence[Tensor]) -> Tensor | None:
    """The float64 2-norm of all elements of all tensors, if one kernel call can take them."""
    if not _use_kernel(tensors):
        return None
    norm = torch.empty((), dtype=torch.float64, device=tensors[0].device)
    return norm if _try_gradient_norm_(norm, tensors) else None
