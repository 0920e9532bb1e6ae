"""det and slogdet against torch.linalg's: many small matrices, one large one, a recipe's step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import OURS, Case, Contest, compiled, forward_backward, op_contest
from fusezoo.ops import det, slogdet

COUNT = 4096
ORDERS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
QUICK_ORDERS = (4, 16)
LARGE_ORDERS = (256, 512, 1024)
# Count and order. With the thread count set, torch fails on a batch of order 150 or more.
MID_SIZED = ((1, 96), (32, 100), (8, 144))
SINGULAR = ((1024, 8), (32, 100), (1, 256))

Op = Callable[[Tensor], Tensor]
OPS: dict[str, tuple[Op, Op]] = {
    "det": (det, torch.linalg.det),
    "slogdet": (lambda x: slogdet(x).logabsdet, lambda x: torch.linalg.slogdet(x).logabsdet),
}


def _operands(count: int, n: int, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """Dense matrices that pivot as random ones do, with a condition number that allows a check."""
    rotations = torch.linalg.qr(torch.randn(count, n, n)).Q
    matrices = (rotations * torch.empty(count, 1, n).uniform_(-0.5, 0.5).exp()).contiguous()
    return [matrices.to(device).requires_grad_()], [torch.randn(count, device=device)]


def _small(ours: Op, stock: Op, n: int, device: torch.device) -> Contest:
    return op_contest(
        ours, {"eager": stock, "compile": compiled(stock)}, *_operands(COUNT, n, device)
    )


def _large(ours: Op, stock: Op, count: int, n: int, device: torch.device) -> Contest:
    inputs, grads = _operands(count, n, device)

    def check() -> None:  # Unlike op_contest's, it expects no kernel.
        wide = [inputs[0].detach().double().requires_grad_()]
        expected = forward_backward(stock, wide, [grads[0].double()])
        for value, truth in zip(forward_backward(ours, inputs, grads), expected, strict=True):
            limit = 1e-3 * truth.abs().max().item()
            torch.testing.assert_close(value.double(), truth, rtol=0, atol=limit)

    return replace(op_contest(ours, {"eager": stock}, inputs, grads), check=check)


def _padded(matrices: Tensor) -> Tensor:
    """Gram matrices whose last fifth of items is padding."""
    matrices[:, -(matrices.shape[1] // 5) :] = 0
    return matrices @ matrices.mT


def _dependent(matrices: Tensor) -> Tensor:
    """Singular in a way that only elimination shows."""
    matrices[:, 3] = 2 * matrices[:, 1]
    return matrices


def _singular(
    spoil: Callable[[Tensor], Tensor], count: int, n: int, device: torch.device
) -> Contest:
    ours, stock = OPS["slogdet"]
    regular = _operands(count, n, device)[0][0].detach()
    matrices = spoil(regular.clone())

    def check() -> None:  # A rounding error may be left where a zero belongs.
        if not (ours(matrices) < stock(regular) - 8).all():
            raise AssertionError("a singular matrix was taken for a regular one")

    return Contest({OURS: partial(ours, matrices), "eager": partial(stock, matrices)}, check)


def _fermions_step(
    layers: str, optim: str, particles: int, device: torch.device
) -> Callable[[], Tensor]:
    """One step of the recipe without Lightning around it. It returns the local energies."""
    # Only these cases need Hydra and Lightning, which a bare GPU machine lacks.
    from fusezoo.recipes.fermions.objective import local_energies, surrogate_loss
    from fusezoo.recipes.fermions.recipe import Fermions
    from fusezoo.recipes.fermions.sampling import metropolis, step_size_for
    from fusezoo.recipes.optimization import Optimization
    from fusezoo.recipes.train import compose

    overrides = f"layers={layers}", f"optim={optim}", f"task.particles={particles}"
    recipe = Fermions(compose("experiment=fermions", *overrides)).to(device)
    model, walkers, moves = recipe.model, recipe.walkers, recipe.make_batch(2, 0, 1)
    optimization = Optimization(recipe.config["optim"], model.parameters())
    optimization.set_hyperparameters(1e-3)  # The walkers start afresh each time, so learn little.

    def step() -> Tensor:
        positions, _ = metropolis(model, walkers, moves, step_size_for(walkers))
        energies = local_energies(model, recipe.trap, positions)
        optimization.optimizer.zero_grad()
        surrogate_loss(model(positions), energies).backward()
        optimization.before_update()
        optimization.optimizer.step()
        return energies

    return step


def _fermions(particles: int, device: torch.device) -> Contest:
    fused = _fermions_step("fused", "momentum", particles, device)
    stock = _fermions_step("stock", "sgd", particles, device)

    def check() -> None:
        torch.testing.assert_close(fused().median(), stock().median(), rtol=1e-3, atol=0)

    return Contest({OURS: fused, "eager": stock}, check)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    for name, ops in OPS.items():
        for n in QUICK_ORDERS if quick else ORDERS:
            yield Case(
                f"{name} float32",
                f"{COUNT} of {n} x {n}",
                4,
                partial(_small, *ops, n, device),
                floor=2.5,
            )
    for name, ops in OPS.items():
        for n in LARGE_ORDERS[-1:] if quick else LARGE_ORDERS:
            build = partial(_large, *ops, 1, n, device)
            yield Case("one large determinant", f"{name} {n} x {n}", 1 / 1.2, build)
    for name, ops in OPS.items():
        for count, n in MID_SIZED[:2] if quick else MID_SIZED:
            build = partial(_large, *ops, count, n, device)
            yield Case("mid-sized determinants", f"{name} {count} of {n} x {n}", 0.9, build)
    for kind, spoil in {"padded": _padded, "dependent": _dependent}.items():
        for count, n in SINGULAR[1:2] if quick else SINGULAR:
            build = partial(_singular, spoil, count, n, device)
            yield Case("singular slogdet", f"{count} {kind} {n} x {n}", 0.1, build)
    for particles in (4,) if quick else (2, 4, 6):
        yield Case(
            "fermions step", f"{particles} particles", 1, partial(_fermions, particles, device)
        )
