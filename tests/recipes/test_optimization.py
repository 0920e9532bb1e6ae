import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from fusezoo.ops._core import native
from fusezoo.recipes.optimization import Optimization, Schedule
from fusezoo.recipes.run.launch import build_recipe
from fusezoo.recipes.train import compose
from tests.recipes.running import TINY, resume, train


@given(st.integers(0, 50), st.integers(1, 200), st.floats(0, 1))
def test_schedule_rises_then_falls(warmup, max_steps, final):
    factors = [Schedule(warmup, final).factor(done, max_steps) for done in range(max_steps)]
    rising, falling = factors[: warmup + 1], factors[warmup:]
    assert rising == pytest.approx([(i + 1) / (warmup + 1) for i in range(len(rising))])
    assert falling == sorted(falling, reverse=True)
    assert all(final <= factor <= 1 for factor in falling)


def test_schedule_is_a_cosine():
    assert Schedule(100, 0.1).factor(1050, 2000) == pytest.approx(0.55)
    assert Schedule(0, 0).factor(1, 3) == pytest.approx(0.75)


@pytest.mark.parametrize("optim", ["momentum", "sgd"])
def test_clips_once_and_decays_only_matrices(optim):
    options = compose(f"optim={optim}")["optim"] | {"lr": 1.0, "weight_decay": 0.5}
    matrix, vector = (torch.nn.Parameter(torch.ones(shape)) for shape in [(1, 1), 1])
    optimization = Optimization(options | {"nesterov": False}, [matrix, vector])
    matrix.grad, vector.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    optimization.before_update()
    # MergedMomentum clips inside its step, with no pass over the gradients before it.
    assert vector.grad.item() == pytest.approx(4.0 if optim == "momentum" else 0.8)
    optimization.optimizer.step()
    assert [matrix.item(), vector.item()] == pytest.approx([1 - 0.6 - 0.5, 1 - 0.8], abs=1e-6)


@pytest.mark.parametrize("optim", ["momentum", "sgd", "adamw", "merged_adamw"])
def test_small_steps_add_up_in_bfloat16(optim):
    options = compose(f"optim={optim}")["optim"] | {"lr": 1e-3}
    if "adamw" not in optim:
        options |= {"momentum": 0, "nesterov": False}
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimization = Optimization(options, [weight])
    for _ in range(100):
        optimization.optimizer.zero_grad()
        weight.sum().backward()
        optimization.before_update()
        optimization.optimizer.step()
    assert weight.item() == torch.tensor(0.9).bfloat16().item()


def test_torchs_optimizer_can_go_without_master_weights():
    options = compose("optim=adamw", "+optim.master_weights=false")["optim"]
    weight = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimization = Optimization(options, [weight])
    assert optimization.optimizer.param_groups[0]["params"][0] is weight
    assert optimization.master_weights == []


def test_merged_adamw_follows_torchs(tmp_path):
    before = native.kernel_calls()
    ours, stock = (
        train(tmp_path / optim, f"optim={optim}", "trainer.precision=64-true")
        for optim in ("merged_adamw", "adamw")
    )
    assert (native.kernel_calls() - before)["merged_adamw", native.backend()] == 8 * 2
    assert ours.losses == pytest.approx(stock.losses, abs=1e-12)


def test_stochastic_rounding_resumes_with_the_same_bits(tmp_path):
    options = ("optim=merged_adamw", "trainer.precision=bf16-true", "schedule.final_fraction=1")
    options += ("optim.master_weights=false", "optim.stochastic_rounding=true")
    whole = train(tmp_path / "whole", *options)
    train(tmp_path / "parts", *options, "trainer.max_steps=4")
    parts = resume(tmp_path / "parts", "trainer.max_steps=8")
    assert parts.losses == whole.losses
    states = [run.checkpoint["optimizer_states"][0]["state"] for run in (whole, parts)]
    assert states[0][0]["exp_avg_sq"].dtype == torch.bfloat16
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    stock = ("layers=stock", "optim=sgd", "trainer.precision=64-true")
    return train(tmp_path_factory.mktemp("float64"), *stock)


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("64-true", torch.float64, 1e-12),
        ("32", torch.float32, 1e-5),
        ("bf16-mixed", torch.float32, 2e-2),
        ("bf16-true", torch.bfloat16, 2e-2),
    ],
)
def test_precision_follows_float64(exact, tmp_path, precision, dtype, tolerance):
    run = train(tmp_path, f"trainer.precision={precision}")
    assert run.column("train_loss") == pytest.approx(exact.column("train_loss"), abs=tolerance)
    assert run.column("val_loss") == pytest.approx(exact.column("val_loss"), abs=tolerance)
    assert {weight.dtype for weight in run.checkpoint["state_dict"].values()} == {dtype}
    if "bf16" in precision:
        assert run.losses != pytest.approx(exact.losses, abs=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "optim", ["momentum", "sgd", "merged_adamw optim.eps=1", "adamw optim.eps=1 +optim.fused=true"]
)
def test_clipping_sees_unscaled_gradients_under_a_loss_scaler(optim):
    """What `16-mixed` does on a GPU, with the same plugin pointed at the CPU.

    A large eps makes AdamW's step depend on the size of the gradients.
    """

    def weight_change(**options):
        recipe = build_recipe(compose(*TINY, *f"optim={optim}".split(), "optim.max_grad_norm=0.2"))
        before = torch.nn.utils.parameters_to_vector(recipe.parameters()).detach()
        Trainer(accelerator="cpu", max_steps=3, barebones=True, **options).fit(recipe)
        return torch.nn.utils.parameters_to_vector(recipe.parameters()).detach() - before

    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaled, plain = (
        weight_change(plugins=MixedPrecision("16-mixed", "cpu", scaler)),
        weight_change(),
    )
    assert 0 < (scaled - plain).norm() < 0.01 * plain.norm()
