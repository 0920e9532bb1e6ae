"""What an optimizer keeps for each parameter, and how it reads a stored copy of that."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._multi_tensor.shards import placed_like
from fusezoo.optim._groups import Group

State = dict[str, Any]

MASTER = "master_param"


def _wants_master(param: Tensor, group: Group) -> bool:
    return bool(group["master_weights"]) and param.dtype in (torch.float16, torch.bfloat16)


def _dtype_and_device(param: Tensor, group: Group) -> tuple[torch.dtype, torch.device]:
    device = torch.device("cpu") if group["offload"] else param.device
    return torch.promote_types(param.dtype, torch.float32), device


def _new(param: Tensor, group: Group, values: Tensor | None = None) -> Tensor:
    """A tensor of state in the parameter's own memory order, which is what the kernels need."""
    dtype, device = _dtype_and_device(param, group)
    # Given a lazy tensor and `device=`, zeros_like returns a wrapper that no kernel can write to.
    tensor = torch.zeros_like(param.to(device), dtype=dtype)
    return tensor if values is None else tensor.copy_(values.to(device))


def completed(state: State, param: Tensor, group: Group, in_use: tuple[str, ...]) -> State:
    """`state` with what a step needs, also after the parameter has changed dtype or device."""
    for key in in_use:
        if state.get(key) is None:
            state[key] = _new(param, group)
    if not _wants_master(param, group):
        state.pop(MASTER, None)
    elif state.get(MASTER) is None or state[MASTER].shape != param.shape:
        state[MASTER] = _new(param, group, param)
    for key in (*in_use, MASTER):
        tensor = state.get(key)
        if tensor is None or tensor.shape != param.shape:  # the update names a wrong shape
            continue
        if (tensor.dtype, tensor.device) != _dtype_and_device(param, group):
            state[key] = _new(param, group, tensor)
    return state


@torch.no_grad()
def restored(
    stored: State,
    param: Tensor,
    group: Group,
    keys: tuple[str, ...],
    in_use: tuple[str, ...],
    name: str,
) -> State:
    """A checked copy of `stored`, at full precision and sharing no memory with it.

    `keys` names the tensors that have the parameter's shape. Those that are not `in_use`, and the
    master, may date from before the parameter was resized, and are then left out.
    """
    if torch.nn.parameter.is_lazy(param):  # It has no shape yet; the first step checks.
        return deepcopy(stored)
    state = {key: deepcopy(item) for key, item in stored.items() if key not in (*keys, MASTER)}
    for key in (*keys, MASTER) if _wants_master(param, group) else keys:
        values = stored.get(key)
        if values is None:
            continue
        if not isinstance(values, Tensor):
            raise TypeError(f"{key} of {name} must be a tensor, got {type(values).__name__}")
        if values.shape != param.shape:
            if key not in in_use:
                continue
            raise ValueError(
                f"{key} of {name} must have shape {tuple(param.shape)}, got {tuple(values.shape)}"
            )
        if values.layout != torch.strided:  # SGD keeps the velocity of a sparse gradient sparse
            values = values.to_dense()
        state[key] = _new(param, group, placed_like(values, param))
    return state
