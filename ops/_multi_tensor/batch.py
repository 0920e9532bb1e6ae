"""The arguments of one update."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """An optimizer's arithmetic. `kernel` and `formula` both end in a step's `settings`."""

    kernel: Callable[..., bool]
    # (weight, grad, states, lr, weight_decay, *settings) -> the new weight and states
    formula: Callable[..., tuple[Tensor, Sequence[Tensor]]]
    state_names: tuple[str, ...]
    # Each parameter then has a counter, and `formula` gets its new value after the settings.
    counts_steps: bool = False


class Step(NamedTuple):
    """What all tensors of one update share. Its own tensors hold one value each."""

    rule: Rule
    settings: tuple[Any, ...]
    rescale_grad: float
    # Every 16-bit parameter has a master, and overrules it wherever the two disagree.
    follow_params: bool = False
    max_grad_norm: float = float("inf")
    grad_norm: Tensor | None = None
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def to(self, device: torch.device) -> "Step":
        return Step._make(item.to(device) if isinstance(item, Tensor) else item for item in self)


class Slot(NamedTuple):
    """One parameter with all that is its own."""

    param: Tensor
    grad: Tensor
    states: Sequence[Tensor]
    master: Tensor | None
    lr: float | Tensor
    weight_decay: float
    counter: Tensor | None = None  # of its steps: one float32, on the device of its states
    noise_stream: int | None = None  # of random bits, if bfloat16 is rounded stochastically

    def written(self) -> list[Tensor]:
        """The tensors that change and have the parameter's shape."""
        return [tensor for tensor in (self.param, *self.states, self.master) if tensor is not None]

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Slot":
        param, grad, *states = map(convert, (self.param, self.grad, *self.states))
        master = None if self.master is None else convert(self.master)
        return self._replace(param=param, grad=grad, states=states, master=master)


class Batch(NamedTuple):
    """Many slots, stored by column."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[Tensor]  # the first state of every parameter, then the second, and so on
    masters: dict[int, Tensor]  # by the position of their parameter, in order
    lrs: Sequence[float] | Tensor  # one, or one for each parameter
    weight_decays: Sequence[float]  # likewise
    counters: Sequence[Tensor] = ()  # none, or one for each parameter
    noise_streams: Sequence[int] = ()  # likewise

    @staticmethod
    def of(slots: Sequence[Slot]) -> "Batch":
        params, grads, states, masters, lrs, weight_decays, *optional = zip(*slots, strict=True)
        columns = [state for column in zip(*states, strict=True) for state in column]
        by_owner = {index: master for index, master in enumerate(masters) if master is not None}
        rates = torch.stack(lrs) if isinstance(lrs[0], Tensor) else lrs
        counters, streams = (() if column[0] is None else column for column in optional)
        return Batch(params, grads, columns, by_owner, rates, weight_decays, counters, streams)

    def written(self) -> list[Tensor]:
        return [*self.params, *self.states, *self.masters.values(), *self.counters]

    def slots(self) -> list[Slot]:
        return [
            Slot(
                param,
                self.grads[index],
                self.states[index :: len(self.params)],
                self.masters.get(index),
                self.lrs[index % len(self.lrs)],
                self.weight_decays[index % len(self.weight_decays)],
                self.counters[index] if self.counters else None,
                self.noise_streams[index] if self.noise_streams else None,
            )
            for index, param in enumerate(self.params)
        ]
