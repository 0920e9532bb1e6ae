"""The optimizer, its clipping and its learning-rate schedule, as the config describes them."""

import inspect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from hydra.utils import get_class
from torch import Tensor, nn

from fusezoo.recipes.errors import RecipeError, one_line, require
from fusezoo.recipes.settings import unknown_key


@dataclass
class Schedule:
    """Linear warm-up, then cosine decay. It has no state, so a resumed run cannot lose any."""

    warmup_steps: int
    final_fraction: float

    def __post_init__(self) -> None:
        require(self.warmup_steps >= 0, "schedule.warmup_steps", self.warmup_steps, "0 or more")
        fraction = self.final_fraction
        require(0 <= fraction <= 1, "schedule.final_fraction", fraction, "from 0 to 1")

    def factor(self, steps_done: int, max_steps: int) -> float:
        if steps_done < self.warmup_steps:
            return (steps_done + 1) / (self.warmup_steps + 1)
        progress = (steps_done - self.warmup_steps) / (max_steps - self.warmup_steps)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return self.final_fraction + (1 - self.final_fraction) * cosine


class Optimization:
    """Gives any optimizer class what the merged ones have built in: clipping and master weights.

    Call `before_update` between backward and the optimizer's step.
    """

    def __init__(self, options: Mapping[str, Any], parameters: Iterable[nn.Parameter]) -> None:
        options = dict(options)
        kind = load_class("optim._target_", options.pop("_target_", None), torch.optim.Optimizer)
        accepted = inspect.signature(kind).parameters
        _check_options(options, accepted)
        self._max_grad_norm = None
        if "max_grad_norm" not in accepted:
            self._max_grad_norm = options.pop("max_grad_norm", None)

        self._updated: list[Tensor] = [p for p in parameters if p.requires_grad]
        self._masters: list[tuple[Tensor, Tensor]] = []
        if "master_weights" not in accepted and options.pop("master_weights", True):
            self._updated = [self._master_of(p) if p.itemsize < 4 else p for p in self._updated]

        matrices = {"params": [p for p in self._updated if p.ndim >= 2]}
        rest: dict[str, Any] = {"params": [p for p in self._updated if p.ndim < 2]}
        if "weight_decay" in accepted:
            rest["weight_decay"] = 0.0
        # Not hydra's `instantiate`, which would turn the groups into DictConfigs.
        try:
            self.optimizer: torch.optim.Optimizer = kind(
                [g for g in (matrices, rest) if g["params"]], **options
            )
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise RecipeError(f"optim: {one_line(error)}") from error
        if self._max_grad_norm is not None:
            # torch's fused optimizers unscale inside their step, which is too late for clipping.
            # Without this flag of theirs, Lightning has the loss scaler do it first.
            vars(self.optimizer).pop("_step_supports_amp_scaling", None)
        if self._masters:
            self.optimizer.register_step_post_hook(self._copy_masters_to_model)
        self._configured = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]

    def _master_of(self, parameter: Tensor) -> Tensor:
        master = parameter.detach().float()
        self._masters.append((parameter, master))
        return master

    @property
    def master_weights(self) -> list[Tensor]:
        """The float32 weights kept here, for an optimizer that keeps none itself."""
        return [master for _, master in self._masters]

    def set_hyperparameters(self, lr_factor: float) -> float:
        """Apply the config's values, over any that a checkpoint brought; return the rate."""
        for group, configured in zip(self.optimizer.param_groups, self._configured, strict=True):
            group.update(configured, lr=configured["lr"] * lr_factor)
        return float(self.optimizer.param_groups[0]["lr"])

    def before_update(self) -> None:
        for parameter, master in self._masters:
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._updated, self._max_grad_norm)

    @torch.no_grad()
    def _copy_masters_to_model(self, *_: object) -> None:
        for parameter, master in self._masters:
            parameter.copy_(master)


def load_class(key: str, path: object, base: type[Any]) -> Any:
    """Import the subclass of `base` that the setting `key` names."""
    try:
        kind = get_class(str(path))
    except (ImportError, ValueError) as error:
        raise RecipeError(f"{key}: cannot load {path}: {error.__cause__ or error}") from error
    require(issubclass(kind, base), key, path, f"a subclass of {base.__name__}")
    return kind


def _check_options(options: Mapping[str, Any], accepted: Mapping[str, inspect.Parameter]) -> None:
    """torch's optimizers take `lr=nan` or `nesterov="no"` without a word."""
    for name, value in options.items():
        key = f"optim.{name}"
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if name == "max_grad_norm":
            require(value is None or (is_number and value > 0), key, value, "positive, or null")
        elif name == "master_weights":
            require(isinstance(value, bool), key, value, "true or false")
        elif name not in accepted:
            raise RecipeError(unknown_key(key, (f"optim.{known}" for known in accepted)))
        elif isinstance(accepted[name].default, bool):
            require(isinstance(value, bool), key, value, "true or false")
        elif isinstance(accepted[name].default, int | float):
            require(is_number and 0 <= value < math.inf, key, value, "a finite number, 0 or more")
