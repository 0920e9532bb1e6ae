"""`torch.optim.SGD` on the merged momentum kernels."""

import math
from collections.abc import Callable
from itertools import compress, islice
from operator import is_
from typing import NamedTuple, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from fusezoo.ops._momentum_checks import check_writable, finite, non_negative
from fusezoo.ops._momentum_kernels import Batch, try_update_
from fusezoo.ops._momentum_norm import combined_norm, gradient_norm
from fusezoo.ops._momentum_shards import local
from fusezoo.ops._momentum_update import update_
from fusezoo.ops.reference.merged_momentum import Rule
from fusezoo.optim._hooks import observed_on_demand
from fusezoo.optim._state import MASTER, VELOCITY, Group, State, completed, restored

# Every state dict of SGD has these, and that of another optimizer does not.
_REQUIRED_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
# These say where and how state is held on this machine, so a state dict does not change them.
_LOCAL_OPTIONS = ("master_weights", "offload")


class _Work(NamedTuple):
    """The part of a group that has gradients, with the group's checked options."""

    group: Group
    params: list[Tensor]
    grads: list[Tensor]
    lrs: list[float] | Tensor
    weight_decay: float
    rule: Rule

    def only(self, chosen: list[bool]) -> "_Work":
        params, grads = compress(self.params, chosen), compress(self.grads, chosen)
        return self._replace(params=list(params), grads=list(grads))

    def batch(self, states: list[State]) -> Batch:
        velocities = [state[VELOCITY] for state in states] if self.rule.momentum else []
        masters = {}
        if self.rule.follow_params:
            masters = {i: state[MASTER] for i, state in enumerate(states) if MASTER in state}
        return Batch(self.params, self.grads, velocities, masters, self.lrs, [self.weight_decay])


class MergedMomentum(Optimizer):
    """SGD with momentum that updates all the tensors of a group in one kernel call.

    The arguments up to `maximize` are those of `torch.optim.SGD`, but for momentum's default.
    Each can also be set for one group.

    Args:
        rescale_grad: Multiplies every gradient, before clipping and weight decay.
        max_grad_norm: Clips by the global 2-norm inside the step, like
            `torch.nn.utils.clip_grad_norm_` but leaving `.grad` as it is.
        master_weights: Keeps a float32 copy of each 16-bit parameter, so small steps add up.
        offload: Keeps velocities and masters in host memory, and updates them on the CPU.

    Attributes:
        grad_norm: The norm that the last step measured, before clipping, as a scalar tensor on the
            gradients' device. None when it measured none.
    """

    grad_norm: Tensor | None = None
    # GradScaler then lends `grad_scale` and `found_inf` to the step instead of reading them.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        rescale_grad: float = 1.0,
        max_grad_norm: float | None = None,
        master_weights: bool = True,
        offload: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "rescale_grad": rescale_grad,
            "max_grad_norm": max_grad_norm,
            "master_weights": master_weights,
            "offload": offload,
        }
        _check_options(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # now in its final form; it goes back once it has passed
        _check_options(group)
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group")
        for index, param in enumerate(group["params"]):
            if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                check_writable(f"params[{index}]", param)
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a state dict of this class or of `torch.optim.SGD`, whole or not at all."""
        # The base class would round the state to each parameter's dtype. Take the state away after
        # the user's last pre-hook, and put it in before their first post-hook.
        states: dict[Tensor, State] = {}
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: self._take(saved, states)),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _take(self, saved: StateDict, states: dict[Tensor, State]) -> StateDict:
        """Copy the parameters' state into `states`, and return the rest of `saved`, completed."""
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
        if saved_sizes != sizes:
            raise ValueError(f"state_dict must have groups of {sizes} tensors, got {saved_sizes}")
        rest, groups = dict(saved["state"]), []
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            if missing := [name for name in _REQUIRED_OPTIONS if name not in saved_group]:
                raise ValueError(f"state_dict is not from SGD or MergedMomentum: no {missing}")
            kept = {name: group[name] for name in ("rescale_grad", "max_grad_norm", "maximize")}
            groups.append(kept | saved_group | {name: group[name] for name in _LOCAL_OPTIONS})
            _check_options(groups[-1])
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if key in rest:
                    states[param] = restored(rest.pop(key), param, group, f"parameter {key}")
        return {**saved, "state": rest, "param_groups": groups}

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @observed_on_demand
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_all()
        return loss

    # The kernels leave a compiler nothing to fuse, and it would start again at each new lr.
    @_disable_dynamo  # torch.compiler.disable, without importing the compiler until it is called
    @torch.no_grad()
    def _update_all(self) -> None:
        works = [work for work in map(_collect, self.param_groups) if work.params]
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        self.grad_norm = _clip_norm(works, grad_scale)
        position = 0
        for work in works:
            rule = work.rule._replace(
                grad_norm=None if work.group["max_grad_norm"] is None else self.grad_norm,
                grad_scale=grad_scale,
                found_inf=None if found_inf is None else local(found_inf),
            )
            if not _try_kernel(work, self._states(work.params, position), rule):
                self._complete_state_and_update(work, rule)
            position += len(work.params)

    def _states(self, params: list[Tensor], position: int = 0) -> list[State]:
        # Hashing a tensor runs Python code. State is made in the order of the step, so it is
        # usually found quicker by `position`, the number of parameters that came before these.
        end = position + len(params)
        if end <= len(self.state) and all(map(is_, islice(self.state, position, end), params)):
            return list(islice(self.state.values(), position, end))
        return [self.state.get(param, {}) for param in params]

    def _complete_state_and_update(self, work: _Work, rule: Rule) -> None:
        states = self._states(work.params)
        is_new = [state.get(VELOCITY) is None for state in states]
        # SGD does not dampen a parameter's first gradient, so a step that is skipped must not
        # create a velocity. Finding that out is the only wait for a GPU.
        dampens_new = rule.dampening != 0 and rule.momentum != 0 and any(is_new)
        found_inf = rule.found_inf
        if found_inf is not None and (dampens_new or found_inf.is_cpu) and found_inf.item():
            return
        for param, state in zip(work.params, states, strict=True):
            if completed(state, param, work.group):
                self.state[param] = state
        if dampens_new:
            new, work = work.only(is_new), work.only([not flag for flag in is_new])
            update_(new.batch(self._states(new.params)), rule._replace(dampening=0.0))
        update_(work.batch(self._states(work.params)), rule)


def _try_kernel(work: _Work, states: list[State], rule: Rule) -> bool:
    """The usual step, where all state is there and fits."""
    try:
        batch = work.batch(states)
    except KeyError:
        return False
    return not work.group["offload"] and try_update_(batch, rule)


def _check_options(group: Group) -> None:
    rule = _collect(group | {"params": []}).rule
    if rule.nesterov and (rule.momentum <= 0 or rule.dampening != 0):
        raise ValueError(
            "nesterov needs a positive momentum and no dampening, "
            f"got momentum={rule.momentum} and dampening={rule.dampening}"
        )


def _collect(group: Group) -> _Work:
    params = group["params"]
    grads = [grad for param in params if (grad := param.grad) is not None]
    if len(grads) != len(params):
        params = [param for param in params if param.grad is not None]

    limit = group["max_grad_norm"]
    if limit is not None and limit != math.inf and finite("max_grad_norm", limit) <= 0:
        raise ValueError(f"max_grad_norm must be positive or None, got {limit}")
    rescale_grad = finite("rescale_grad", group["rescale_grad"])
    rule = Rule(
        momentum=non_negative("momentum", group["momentum"]),
        nesterov=bool(group["nesterov"]),
        rescale_grad=-rescale_grad if group["maximize"] else rescale_grad,
        dampening=finite("dampening", group["dampening"]),
        follow_params=bool(group["master_weights"]),
        max_grad_norm=math.inf if limit is None else float(limit),
    )
    lr = group["lr"]
    stays_on_device = isinstance(lr, Tensor) and not lr.is_cpu and lr.numel() == 1
    lrs = lr.reshape(1) if stays_on_device else [non_negative("lr", lr)]
    weight_decay = non_negative("weight_decay", group["weight_decay"])
    return _Work(group, params, grads, lrs, weight_decay, rule)


def _clip_norm(works: list[_Work], grad_scale: Tensor | None) -> Tensor | None:
    """The norm of the unscaled and rescaled gradients of all groups that clip."""
    by_rescale: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
    for work in works:
        if work.group["max_grad_norm"] is not None:
            params, grads = by_rescale.setdefault(abs(work.rule.rescale_grad), ([], []))
            params += work.params
            grads += work.grads
    if not by_rescale:
        return None
    norms = []
    for rescale, (params, grads) in by_rescale.items():
        norm = gradient_norm(params, grads)
        norms.append(norm if rescale == 1 else norm * rescale)
    norm = norms[0] if len(norms) == 1 else combined_norm(norms)
    return norm if grad_scale is None else norm / grad_scale.to(norm.device).reshape(())
