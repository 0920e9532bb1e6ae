"""Spares a step torch's wrapper for hooks and profiling while nobody is listening."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

_Step = TypeVar("_Step", bound=Callable[..., Any])
_optimizers = import_module("torch.optim.optimizer")  # torch.optim deletes the attribute


def _is_observed(optimizer: Optimizer) -> bool:
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _optimizers._global_optimizer_pre_hooks
            or _optimizers._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
    except AttributeError:  # these names are private, and the wrapper is always right
        return True


def observed_on_demand(step: _Step) -> _Step:
    """The wrapper's profiler range is opened even with no profiler: a fifth of a small step."""
    observed = Optimizer.profile_hook_step(step)

    @wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return (observed if _is_observed(self) else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]  # or Optimizer would wrap it again
    return cast(_Step, choose)
