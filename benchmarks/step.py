"""The default recipe's whole training step, without Lightning's loop and logging around it."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import OURS, Case, Contest, fusion_alone, require_kernels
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
        optimization.optimizer.zero_grad()
        loss.backward()
        optimization.before_update()
        optimization.optimizer.step()
        return loss.detach()

    return step


def saved_bytes(layers: str, *, dropout: float) -> int:
    """The memory that one forward pass keeps alive for backward, apart from the parameters."""
    recipe = _recipe(layers, dropout)
    storages: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        next_token_loss(recipe.model, recipe.make_batch(1, 0, 1))
    for parameter in recipe.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def _contest(dropout: float, device: torch.device, with_compiled: bool) -> Contest:
    step = partial(training_step, device=str(device))

    def check() -> None:
        # Without dropout, whose masks differ.
        fused, stock = step("fused", "momentum"), step("stock", "sgd")
        for _ in range(3):
            with require_kernels():
                torch.testing.assert_close(fused(), stock(), rtol=0, atol=1e-4)

    runs = {
        OURS: step("fused", "momentum", dropout=dropout),
        "stock": step("stock", "sgd", dropout=dropout),
    }
    context = fusion_alone(runs[OURS])
    if with_compiled:
        torch.compiler.reset()
        context["stock compiled"] = step("stock", "sgd", dropout=dropout, compile=True)
    return Contest(runs, check, context=context)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for group, dropout, target in (("GPT step", 0.0, 1.07), ("GPT step, dropout", 0.1, 1.15)):
        yield Case(group, "default recipe", target, partial(_contest, dropout, device, not quick))
