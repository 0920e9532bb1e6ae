"""What an optimizer keeps for each parameter, and how it reads a stored copy of that."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusezoo.ops._multi_tensor.checks import non_negative
from fusezoo.ops._multi_tensor.shards import placed_like

State = dict[str, Any]

MASTER, STEPS = "master_param", "step"


class Keeping(NamedTuple):
    """Which state the parameters of one group have, in what precision, and where."""

    keys: tuple[str, ...]  # the rule's tensors, which have their parameter's shape
    in_use: tuple[str, ...]
    counts_steps: bool
    master_weights: bool
    stochastic_rounding: bool
    offload: bool

    def completed(self, state: State, param: Tensor) -> State:
        """`state` with what a step needs, also after the parameter has changed dtype or device."""
        if self.counts_steps:
            state[STEPS] = self._counter(param, state.get(STEPS))
        for key in self.in_use:
            if state.get(key) is None:
                state[key] = self._new(param)
        if not self._wants_master(param):
            state.pop(MASTER, None)
        elif state.get(MASTER) is None or state[MASTER].shape != param.shape:
            state[MASTER] = self._new(param, param)
        for key in (*self.in_use, MASTER):
            tensor = state.get(key)
            if tensor is None or tensor.shape != param.shape:  # the update names a wrong shape
                continue
            if (tensor.dtype, tensor.device) != (self._dtype(param), self._device(param)):
                state[key] = self._new(param, tensor)
        return state

    @torch.no_grad()
    def restored(self, stored: State, param: Tensor, name: str) -> State:
        """A checked copy of `stored`, at the precision that is kept and sharing no memory with it.

        Tensors that are not in use, and the master, may date from before the parameter was resized,
        and are then left out.
        """
        if torch.nn.parameter.is_lazy(param):  # It has no shape yet; the first step checks.
            return deepcopy(stored)
        shaped = (*self.keys, MASTER)
        state = {key: deepcopy(item) for key, item in stored.items() if key not in shaped}
        if self.counts_steps and stored:
            steps = non_negative(f"{STEPS} of {name}", stored.get(STEPS))
            state[STEPS] = self._counter(param, steps)
        for key in shaped if self._wants_master(param) else self.keys:
            values = stored.get(key)
            if values is None:
                continue
            if not isinstance(values, Tensor):
                raise TypeError(f"{key} of {name} must be a tensor, got {type(values).__name__}")
            if values.shape != param.shape:
                if key not in self.in_use:
                    continue
                raise ValueError(
                    f"{key} of {name} must have shape {tuple(param.shape)}, "
                    f"got {tuple(values.shape)}"
                )
            if values.layout != torch.strided:  # SGD keeps the velocity of a sparse gradient sparse
                values = values.to_dense()
            state[key] = self._new(param, placed_like(values, param))
        return state

    def _wants_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype in (torch.float16, torch.bfloat16)

    def _dtype(self, param: Tensor) -> torch.dtype:
        narrowest = torch.bfloat16 if self.stochastic_rounding else torch.float32
        return torch.promote_types(param.dtype, narrowest)

    def _device(self, param: Tensor) -> torch.device:
        return torch.device("cpu") if self.offload else param.device

    def _new(self, param: Tensor, values: Tensor | None = None) -> Tensor:
        """A tensor of state in the parameter's own memory order, which is what the kernels need."""
        device = self._device(param)
        # Given a lazy tensor and `device=`, zeros_like gives a wrapper that no kernel can write.
        tensor = torch.zeros_like(param.to(device), dtype=self._dtype(param))
        return tensor if values is None else tensor.copy_(values.to(device))

    def _counter(self, param: Tensor, steps: Tensor | float | None) -> Tensor:
        """A float32, as in torch, beside the state: the kernel counts, since it may skip a step."""
        if isinstance(steps, Tensor):
            return steps.to(self._device(param), torch.float32)
        return torch.full((), steps or 0, dtype=torch.float32, device=self._device(param))
