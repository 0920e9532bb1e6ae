"""An update by any rule, and the gradient norm, in plain torch and one tensor at a time."""

from functools import reduce

import torch
from torch import Tensor

from fusezoo.ops._multi_tensor.batch import Slot, Step
from fusezoo.ops._multi_tensor.rounding import random_bits, rounded_stochastically

_CLIP_EPS = 1e-6  # what torch.nn.utils.clip_grad_norm_ adds to the norm


def _widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _grad_factor(step: Step) -> float | Tensor:
    factor: float | Tensor = step.rescale_grad
    if step.grad_scale is not None:
        factor = factor / step.grad_scale.to(_widest_float(step.grad_scale.device)).reshape(())
    if step.grad_norm is not None:
        size = step.grad_norm + _CLIP_EPS
        factor = factor * torch.where(size <= step.max_grad_norm, 1.0, step.max_grad_norm / size)
    return factor


def _unless_skipped(new: Tensor, old: Tensor | float, step: Step) -> Tensor:
    return new if step.found_inf is None else new.where(step.found_inf.reshape(()) == 0, old)


def update_(slot: Slot, step: Step) -> None:
    """Take one step, in float32 or wider, and copy each result into the tensor it belongs to."""
    param, grad, states, master, lr, weight_decay, counter, noise_stream = slot
    dtypes = (tensor.dtype for tensor in (grad, *slot.written()))
    dtype = reduce(torch.promote_types, dtypes, torch.float32)

    weight = param.to(dtype)
    if master is not None and step.follow_params:
        weight = master.to(dtype).where(master.to(param.dtype) == param, weight)
    elif master is not None:
        weight = master.to(dtype)

    grad, before = grad.to(dtype) * _grad_factor(step), [state.to(dtype) for state in states]
    settings = step.settings
    if counter is not None:
        steps = counter.reshape(()) + 1
        counter.copy_(_unless_skipped(steps, counter, step))
        settings = (*settings, steps.to(_widest_float(steps.device)))
    weight, after = step.rule.formula(weight, grad, before, lr, weight_decay, *settings)
    if noise_stream is not None and param.dtype == torch.bfloat16:
        random = random_bits(noise_stream, steps, param)
        weight, *after = (
            rounded_stochastically(new, random, n) for n, new in enumerate((weight, *after))
        )
    for state, new in zip(states, after, strict=True):
        state.copy_(_unless_skipped(new, state, step))
    if master is not None:
        weight = weight.to(master.dtype)  # so that the parameter is its master, rounded
        master.copy_(_unless_skipped(weight, master, step))
    param.copy_(_unless_skipped(weight, param, step))


def sparse_update_(slot: Slot, step: Step) -> None:
    """`update_` for a sparse COO gradient and no state, master or decay: only its rows move."""
    grad = slot.grad.coalesce()
    values = grad.values() * _grad_factor(step)
    change, _ = step.rule.formula(values.new_zeros(()), values, (), slot.lr, 0, *step.settings)
    change = _unless_skipped(change, 0.0, step).to(slot.param.dtype)
    slot.param.index_put_(tuple(grad.indices()), change, accumulate=True)


def norm(tensor: Tensor) -> Tensor:
    wide = _widest_float(tensor.device)
    if tensor.numel() == 0:
        return torch.zeros((), dtype=wide, device=tensor.device)
    values = tensor.abs().to(wide)
    largest = values.amax()
    unit = largest.where((largest > 0) & (largest < torch.inf), 1.0)  # keeps the squares in range
    return (values / unit).square().sum().sqrt() * unit
