"""Spares a step torch's wrapper for hooks and profiling while nobody is listening."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

_Step = TypeVar("_Step", bound=Callable[..., Any])


def observed_on_demand(step: _Step) -> _Step:
    """The wrapper's profiler range is opened even with no profiler: a fifth of a small step."""
    observed = Optimizer.profile_hook_step(step)

    @wraps(step)
    def choose(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (observed if is_observed else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]  # or Optimizer would wrap it again
    return cast(_Step, choose)
