"""The default recipe's whole training step, without Lightning's loop and logging around it."""

import itertools
from collections.abc import Callable

from torch import Tensor

from benchmarks.steps.profile import kept_for_backward
from fusezoo.recipes.gpt.model import next_token_loss
from fusezoo.recipes.gpt.recipe import LanguageModel
from fusezoo.recipes.optimization import Optimization
from fusezoo.recipes.train import compose

_BATCHES = 16
# A tenth of the peak rate needs no warm-up, and costs the same.
_LR_FACTOR = 0.1


def _recipe(layers: str, dropout: float, *overrides: str) -> LanguageModel:
    return LanguageModel(compose(f"layers={layers}", f"model.dropout={dropout}", *overrides))


def training_step(
    layers: str, optim: str, *, dropout: float = 0.0, compile: bool = False, device: str = "cpu"
) -> Callable[[], Tensor]:
    """A function that runs forward, backward, clipping and the update, and returns the loss."""
    recipe = _recipe(layers, dropout, f"optim={optim}")
    model = recipe.model.to(device)
    if compile:
        model.compile()
    optimization = Optimization(recipe.config["optim"], model.parameters())
    optimization.set_hyperparameters(_LR_FACTOR)
    batches = itertools.cycle([recipe.make_batch(1 + i, 0, 1).to(device) for i in range(_BATCHES)])

    def step() -> Tensor:
        loss = next_token_loss(model, next(batches))
        loss.backward()
        optimization.before_update()
        optimization.optimizer.step()
        optimization.optimizer.zero_grad()
        return loss.detach()

    return step


def saved_bytes(layers: str, *, dropout: float) -> int:
    recipe = _recipe(layers, dropout)
    batch = recipe.make_batch(1, 0, 1)
    return kept_for_backward(recipe, lambda: next_token_loss(recipe.model, batch))
