"""What every merged optimizer does, whatever its rule."""

import math
from collections.abc import Callable
from functools import wraps
from itertools import islice
from operator import is_
from typing import Any, ClassVar, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from fusezoo.ops._core import private
from fusezoo.ops._multi_tensor.batch import Batch, Rule, Step
from fusezoo.ops._multi_tensor.checks import check_writable
from fusezoo.ops._multi_tensor.kernels import try_update_
from fusezoo.ops._multi_tensor.shards import local
from fusezoo.ops._multi_tensor.update import update_
from fusezoo.optim._clipping import Clipping
from fusezoo.optim._groups import Group, Work, check_rounding, collect, with_noise
from fusezoo.optim._state import MASTER, STEPS, Keeping, State

_Method = TypeVar("_Method", bound=Callable[..., Any])

# These say where and how state is held on this machine, so a state dict does not change them.
_LOCAL_OPTIONS = ("master_weights", "stochastic_rounding", "offload")
# A state dict of torch's optimizer may lack these.
_EXTRA_OPTIONS = ("rescale_grad", "max_grad_norm", "maximize", "seed")


def _observed_on_demand(step: _Method) -> _Method:
    """torch's wrapper opens a profiler range even with no profiler: a fifth of a small step."""
    observed = Optimizer.profile_hook_step(step)

    @wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (observed if private.optimizer_is_observed(self) else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]  # or Optimizer would wrap it again
    return cast(_Method, choose)


class MergedOptimizer(Optimizer):
    """Groups, master weights, clipping, loss scaling and state dicts, round a subclass's rule.

    The subclass's defaults hold its own options, and `lr`, `weight_decay`, `maximize`,
    `rescale_grad`, `max_grad_norm`, `master_weights` and `offload`. Where the rule counts steps,
    they also hold `stochastic_rounding` and `seed`.
    """

    _rule: ClassVar[Rule]
    _state_keys: ClassVar[tuple[str, ...]]
    """The rule's states, which have their parameter's shape and start at zero."""
    _required_keys: ClassVar[tuple[str, ...]] = ()
    """Those that cannot start again at zero once their parameter has taken steps."""
    _stock_name: ClassVar[str]
    _stock_options: ClassVar[tuple[str, ...]]
    """Options that tell a state dict of that torch optimizer from any other's."""

    grad_norm: Tensor | None = None
    # GradScaler then lends `grad_scale` and `found_inf` to the step instead of reading them.
    _step_supports_amp_scaling = True
    # For a copy or an unpickled optimizer, which skips the constructor.
    _clipping = Clipping()
    _has_clipped = False

    def _settings(self, group: Group) -> Any:
        """The checked options that are the rule's own, as the tuple that it takes."""
        raise NotImplementedError

    def _check_settings(self, settings: Any) -> None:
        """Raise if a new group's settings make no sense together."""

    def _keys_in_use(self, group: Group) -> tuple[str, ...]:
        """The leading `_state_keys` that the group's options call for."""
        return self._state_keys

    def _first_settings(self, settings: Any) -> Any:
        """The settings of the step that creates a parameter's state."""
        return settings

    def __init__(self, params: ParamsT, defaults: Group, differentiable: bool = False) -> None:
        if differentiable:
            raise ValueError("differentiable must be False: autograd does not record the kernels")
        self._check_new(defaults, [])
        self._clipping = Clipping.around_caller()
        super().__init__(params, defaults)

    def _checked(self, options: Group) -> Work:
        return collect(options | {"params": []}, self._settings(options))

    def _check_new(self, options: Group, params: list[Tensor]) -> None:
        self._check_settings(self._checked(options).settings)
        if self._rounds_stochastically(options):
            check_rounding(options, (param for param in params if param.requires_grad))

    def _rounds_stochastically(self, group: Group) -> bool:
        return self._rule.counts_steps and bool(group["stochastic_rounding"])

    def _keeping(self, group: Group) -> Keeping:
        return Keeping(
            self._state_keys,
            self._keys_in_use(group),
            self._rule.counts_steps,
            bool(group["master_weights"]),
            self._rounds_stochastically(group),
            bool(group["offload"]),
        )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # now in its final form; it goes back once it has passed
        self._check_new(group, group["params"])
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group")
        for index, param in enumerate(group["params"]):
            if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                check_writable(f"params[{index}]", param)
        self._clipping.check([group])
        self.param_groups.append(group)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a state dict of this class or of torch's counterpart, whole or not at all."""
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
            if missing := [name for name in self._stock_options if name not in saved_group]:
                kinds = f"{self._stock_name} or {type(self).__name__}"
                raise ValueError(f"state_dict is not from {kinds}: no {missing}")
            extra, own = (
                {name: group[name] for name in names if name in group}
                for names in (_EXTRA_OPTIONS, _LOCAL_OPTIONS)
            )
            groups.append(extra | saved_group | own)
            # Our own options load as they were saved, good or bad: each step checks them.
            if "rescale_grad" not in saved_group:
                self._checked(groups[-1])
            keeping = self._keeping(groups[-1])
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if key not in rest:
                    continue
                stored = rest.pop(key)
                if stored and (missing := [n for n in self._required_keys if n not in stored]):
                    raise ValueError(f"the state of parameter {key} is incomplete: no {missing}")
                states[param] = keeping.restored(stored, param, f"parameter {key}")
        return {**saved, "state": rest, "param_groups": groups}

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @_observed_on_demand
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_all()
        return loss

    # The kernels leave a compiler nothing to fuse, and it would start again at each new lr.
    @private.disable_dynamo
    @torch.no_grad()
    def _update_all(self) -> None:
        works = self._works()
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        found_inf = None if found_inf is None else local(found_inf)
        clipped = [work for work in works if work.max_grad_norm is not None]
        if clipped and not self._has_clipped:  # The option, or the wrapper, may have come late.
            self._clipping.check(self.param_groups)
            self._has_clipped = True
        self.grad_norm = self._clipping.norm(clipped, grad_scale) if clipped else None

        position = 0
        for work in works:
            if not work.params:
                continue
            group, limit = work.group, work.max_grad_norm
            step = Step(
                self._rule,
                work.settings,
                work.rescale_grad,
                bool(group["master_weights"]),
                math.inf if limit is None else limit,
                None if limit is None else self.grad_norm,
                grad_scale,
                found_inf,
            )
            if group["offload"] or not self._try_kernel(work, step, position):
                self._complete_state_and_update(work, step)
            position += len(work.params)

    def _works(self) -> list[Work]:
        works, earlier = [], 0
        for group in self.param_groups:
            work = collect(group, self._settings(group))
            works.append(with_noise(work, earlier) if self._rounds_stochastically(group) else work)
            earlier += len(group["params"])
        return works

    def _try_kernel(self, work: Work, step: Step, position: int) -> bool:
        """The usual step, where all state is there and fits."""
        try:
            batch = self._batch(work, position)
        except KeyError:
            return False
        return try_update_(batch, step)

    def _complete_state_and_update(self, work: Work, step: Step) -> None:
        states, keeping = self._states(work.params), self._keeping(work.group)
        is_new = [any(state.get(key) is None for key in keeping.in_use) for state in states]
        first = self._first_settings(step.settings)
        # Where a first step is unlike the others, one that is skipped must create no state.
        # Finding that out is the only wait for a GPU.
        starts_apart, found_inf = first != step.settings and any(is_new), step.found_inf
        if found_inf is not None and (starts_apart or found_inf.is_cpu) and found_inf.item():
            return
        for param, state in zip(work.params, states, strict=True):
            if keeping.completed(state, param):
                self.state[param] = state
        if starts_apart:
            update_(self._batch(work.only(is_new)), step._replace(settings=first))
            work = work.only([not flag for flag in is_new])
        update_(self._batch(work), step)

    def _batch(self, work: Work, position: int = 0) -> Batch:
        states = self._states(work.params, position)
        columns = [state[key] for key in self._keys_in_use(work.group) for state in states]
        masters = {}
        if work.group["master_weights"]:
            masters = {i: state[MASTER] for i, state in enumerate(states) if MASTER in state}
        counters = [state[STEPS] for state in states] if self._rule.counts_steps else []
        rates = work.lrs, [work.weight_decay]
        return Batch(
            work.params, work.grads, columns, masters, *rates, counters, work.noise_streams
        )

    def _states(self, params: list[Tensor], position: int = 0) -> list[State]:
        # Hashing a tensor runs Python code. State is made in the order of the step, so it is
        # usually found quicker by `position`, the number of parameters that came before these.
        end = position + len(params)
        if end <= len(self.state) and all(map(is_, islice(self.state, position, end), params)):
            return list(islice(self.state.values(), position, end))
        return [self.state.get(param, {}) for param in params]
