"""MergedAdamW against torch's AdamW in float64, which in that precision is the definition."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import AdamW

from fusezoo.ops._core import native
from fusezoo.optim import MergedAdamW, MergedMomentum
from tests.backends import FLOAT_DTYPES
from tests.optim.oracle import (
    LAYOUTS,
    assert_rounded,
    give_grads,
    lazy_device,
    parameter,
    through_a_file,
    twins,
)

F16, BF16, F32, F64 = FLOAT_DTYPES


def assert_same_training(ours, theirs, atol=1e-14):
    found, expected = (
        ([group["params"] for group in each.param_groups], each.state_dict()["state"])
        for each in (ours, theirs)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=atol, check_device=False)


@given(
    betas=st.tuples(st.sampled_from([0.0, 0.5, 0.9]), st.sampled_from([0.0, 0.5, 0.999])),
    eps=st.sampled_from([1e-8, 0.5]),
    weight_decay=st.sampled_from([0, 0.1]),
    amsgrad=st.booleans(),
    maximize=st.booleans(),
    missing=st.lists(st.sets(st.integers(0, 3), max_size=2), min_size=3, max_size=3),
)
def test_follows_adamw(backend, betas, eps, weight_decay, amsgrad, maximize, missing):
    """A parameter that misses a step does not count it, and an empty one counts all the same."""
    ours, theirs = twins(backend.device)
    options = (0.1, betas, eps, weight_decay, amsgrad)
    optimizers = [
        kind([{"params": p[:2]}, {"params": p[2:], "lr": 0.3}], *options, maximize=maximize)
        for kind, p in ((MergedAdamW, ours), (AdamW, theirs))
    ]
    for absent in missing:
        give_grads(ours, theirs, scale=1 + 1 / 3)
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            for param in pair:  # At beta2 = 0, a gradient of 0 would make a step of 1 / eps.
                param.grad = None if index in absent else param.grad.add_(param.grad == 0)
        with backend.runs("merged_adamw"):
            for optimizer in optimizers:
                optimizer.step()
    assert_same_training(*optimizers, atol=1e-13)


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype"), [*((d, d) for d in FLOAT_DTYPES), (F16, F32), (BF16, F32)], ids=str
)
def test_each_dtype_is_rounded_once(backend, dtype, grad_dtype, master_weights):
    sizes = [1, 31, 32, 33, 1024, 4100]
    ours = [parameter(torch.randn(n).clamp(-2, 2), backend.device, dtype) for n in sizes]
    exact = [parameter(param, dtype=F64) for param in ours]
    options = {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True}
    optimizer = MergedAdamW(ours, **options, master_weights=master_weights)
    oracle = AdamW(exact, **options)
    for _ in range(3):
        give_grads(exact)
        for param, twin in zip(ours, exact, strict=True):
            param.grad_dtype = grad_dtype
            param.grad = twin.grad.to(backend.device, grad_dtype)
            twin.data.copy_(optimizer.state[param].get("master_param", param))
        with backend.runs("merged_adamw"):
            optimizer.step()
        oracle.step()
    for param, twin in zip(ours, exact, strict=True):
        state = optimizer.state[param]
        assert ("master_param" in state) == (master_weights and dtype.itemsize == 2)
        assert_rounded(param, twin.detach())
        assert_rounded(state.get("master_param", param), twin.detach())
        for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
            assert state[key].dtype == torch.promote_types(dtype, F32)
            scale = oracle.state[twin][key].abs().max().clamp(min=1e-3)
            assert_rounded(state[key] / scale.item(), oracle.state[twin][key] / scale)


def test_many_tensors_take_one_call_and_each_its_own_count(kernel_backend):
    ours = [parameter(torch.randn(3), kernel_backend.device, F64) for _ in range(500)]
    theirs = [parameter(param) for param in ours]
    optimizers = MergedAdamW(ours), AdamW(theirs)
    before = native.kernel_calls()
    for stride in (7, 1):
        give_grads(ours[::stride], theirs[::stride])
        for optimizer in optimizers:
            optimizer.step()
    assert native.kernel_calls() - before == {("merged_adamw", kernel_backend.name): 2}
    assert_same_training(*optimizers)


@pytest.mark.parametrize("grad_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layouts(backend, layout, grad_layout):
    exact = parameter(torch.randn(5, 7), dtype=F64)
    param = torch.nn.Parameter(LAYOUTS[layout](exact.detach().to(backend.device)))
    optimizers = MergedAdamW([param], 0.1), AdamW([exact], 0.1)
    for _ in range(2):
        give_grads([exact])
        param.grad = LAYOUTS[grad_layout](exact.grad.to(backend.device))
        with backend.runs("merged_adamw"):
            for optimizer in optimizers:
                optimizer.step()
    assert_same_training(*optimizers)


def test_complex_parameters_and_sparse_gradients(backend):
    ours, theirs = (
        [parameter([1 + 2j], device, torch.complex128, 3 - 4j), parameter([1, 2], device, F64)]
        for device in (backend.device, "cpu")
    )
    theirs[1].grad = torch.tensor([0, 3], dtype=F64)
    ours[1].grad = theirs[1].grad.to(backend.device).to_sparse()
    optimizers = MergedAdamW(ours, amsgrad=True), AdamW(theirs, amsgrad=True)
    for optimizer in optimizers * 2:
        optimizer.step()
    assert_same_training(*optimizers)


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_a_scheduler_drives_lr_and_betas_while_the_step_clips(backend, tensor_lr):
    ours, theirs = twins(backend.device)
    lr = torch.tensor(0.1, dtype=F64, device=backend.device) if tensor_lr else 0.1
    optimizers = MergedAdamW(ours, lr, rescale_grad=0.5, max_grad_norm=2), AdamW(theirs)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.5, total_steps=8) for o in optimizers]
    for step in range(7):
        give_grads(ours, theirs, scale=2.0 ** (step - 3))
        for param in theirs:
            param.grad /= 2
        norm = torch.nn.utils.clip_grad_norm_(theirs, 2)
        for stepper in (*optimizers, *schedules):
            stepper.step()
        assert optimizers[0].grad_norm.item() == pytest.approx(norm.item(), rel=1e-14)
    assert_same_training(*optimizers)


@pytest.mark.parametrize("overflow_at", [0, 2])
def test_a_step_that_the_scaler_skips_counts_for_none(backend, overflow_at):
    scaled, plain = (parameter(torch.ones(20), backend.device) for _ in range(2))
    optimizers = [MergedAdamW([param], max_grad_norm=1) for param in (scaled, plain)]
    scaler = torch.amp.GradScaler(backend.device.type, init_scale=256)
    for step in range(4):
        give_grads([plain])
        scaled.grad = scaler.scale(plain.grad)
        if step == overflow_at:
            scaled.grad[3] = math.inf
        else:
            optimizers[1].step()
        scaler.step(optimizers[0])
        scaler.update()
    assert optimizers[0].state[scaled]["step"] == 3
    assert_same_training(*optimizers, atol=0)


def test_float16_survives_a_gradient_whose_square_it_cannot_hold(backend):
    param = parameter([1.0], backend.device, F16, grad=1e-3)
    optimizer = MergedAdamW([param], weight_decay=0)
    optimizer.step()
    param.grad.zero_()
    optimizer.step()
    assert optimizer.state[param]["master_param"].item() == pytest.approx(0.99833, abs=1e-5)
    assert param.item() == torch.tensor(0.99833).half().item()


def test_small_steps_add_up_in_bfloat16(backend):
    param = parameter([1.0], backend.device, BF16, grad=1)
    optimizer = MergedAdamW([param], weight_decay=0)
    for _ in range(100):
        optimizer.step()
    assert optimizer.state[param]["master_param"].item() == pytest.approx(0.9, abs=1e-5)
    assert param.item() == torch.tensor(0.9).bfloat16().item()


def test_extreme_values_stay_in_their_own_elements(backend):
    """The square of 1e20 overflows float32, but its share of the second moment does not."""
    values, grads = [1, 1, 1, -math.inf, 1], [1e20, 1e-30, math.nan, 0, 1]
    param, exact = (
        parameter(values, d, t, grads) for d, t in ((backend.device, F32), ("cpu", F64))
    )
    MergedAdamW([param], 0.1, amsgrad=True).step()
    AdamW([exact], 0.1, amsgrad=True).step()
    torch.testing.assert_close(param.cpu(), exact.float(), rtol=2e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(("eps", "sinks"), [(1e-8, True), (1e-30, False)])
def test_idle_moments_reach_zero_unless_eps_is_as_small(kernel_backend, eps, sinks):
    param = parameter([1.0], kernel_backend.device, grad=1e-18)
    optimizer = MergedAdamW([param], betas=(0.6, 0.9), eps=eps)
    for _ in range(150):
        optimizer.step()
        param.grad.zero_()
    moments = [optimizer.state[param][key].item() for key in ("exp_avg", "exp_avg_sq")]
    assert [moment == 0 for moment in moments] == [sinks] * 2


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("device", ["lazy", "cuda"])
def test_another_device_is_updated_in_place(device, offload, dtype):
    device = lazy_device() if device == "lazy" else device
    param = parameter(torch.ones(2, 3), device, dtype, grad=1)
    optimizer = MergedAdamW([param], 0.25, weight_decay=0, max_grad_norm=10, offload=offload)
    optimizer.step()
    state = optimizer.state[param]
    row, mean, steps = param.detach()[1], state["exp_avg"][1], state["step"]
    before = native.kernel_calls()
    optimizer.step()
    assert (native.kernel_calls() - before)["merged_adamw", native.backend("cpu")] == offload
    assert all(tensor.is_cpu == offload for tensor in state.values())
    assert row.cpu().tolist() == pytest.approx([0.5] * 3)
    assert mean.cpu().tolist() == pytest.approx([0.19] * 3)
    assert steps.item() == 2


def test_all_that_is_written_gets_a_new_version(backend):
    param = parameter([1.0], backend.device, BF16, grad=1)
    optimizer = MergedAdamW([param], amsgrad=True)
    optimizer.step()
    written = [param, *optimizer.state[param].values()]
    versions = [tensor._version for tensor in written]
    optimizer.step()
    assert len(written) == 6
    assert all(t._version > version for t, version in zip(written, versions, strict=True))


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("source", "target"), [(AdamW, MergedAdamW), (MergedAdamW, AdamW)])
def test_state_dicts_move_both_ways(source, target, fused, amsgrad):
    params = [parameter(torch.randn(n), dtype=F64) for n in (3, 20)]
    first = source(params, 0.1, (0.5, 0.7), 0.01, 0.2, amsgrad, maximize=True, fused=fused)
    for used in (1, 2):
        give_grads(params[:used])
        first.step()
    others = [parameter(param) for param in params]
    second = target(others, fused=fused)
    second.load_state_dict(through_a_file(first.state_dict()))
    give_grads(params, others)
    first.step()
    second.step()
    assert_same_training(first, second)


def test_the_stored_format_loads_unrounded_and_copied():
    """With a plain number as the count, as old releases of torch stored it."""
    values = torch.tensor([1.001])
    state = {"step": 3, "exp_avg": values, "exp_avg_sq": values, "master_param": values}
    group = {"lr": 0.5, "betas": [0.9, 0.99], "eps": 0, "weight_decay": 0, "amsgrad": False}
    param = parameter([1.0], dtype=BF16, grad=1)
    optimizer = MergedAdamW([param], max_grad_norm=2, seed=5)
    for steps in (3, torch.tensor(3.0), torch.tensor([3])):
        stored = {"state": {0: state | {"step": steps}}, "param_groups": [group | {"params": [0]}]}
        original = copy.deepcopy(stored)
        optimizer.load_state_dict(stored)
        assert optimizer.state[param] == state
        optimizer.step()
        assert optimizer.state[param]["step"].tolist() == 4
        assert stored == original
    assert [optimizer.param_groups[0][key] for key in ("max_grad_norm", "seed")] == [2, 5]


@pytest.mark.parametrize(
    ("kind", "change", "error", "message"),
    [
        (MergedMomentum, {}, ValueError, "not from AdamW or MergedAdamW"),
        (torch.optim.RAdam, {}, ValueError, r"no \['amsgrad'\]"),
        (AdamW, {"step": None}, TypeError, "step of parameter 0 must be a number"),
        (AdamW, {"step": torch.tensor(-1.0)}, ValueError, "step of parameter 0 must not be neg"),
        (AdamW, {"exp_avg_sq": torch.ones(3)}, ValueError, r"exp_avg_sq of .* shape \(2,\)"),
    ],
)
def test_a_refused_state_dict_changes_nothing(kind, change, error, message):
    params = [parameter([1.0, 2.0], grad=1)]
    source, optimizer = kind(params, lr=5), MergedAdamW(params)
    source.step()
    source.state[params[0]].update(change)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(error, match=message):
        optimizer.load_state_dict(source.state_dict())
    assert optimizer.state_dict() == before


def test_a_lost_moment_is_refused_but_amsgrad_may_start_late():
    """A second moment of zero beside an old first one would make a step of thousands of lr."""
    param = parameter([1.0], grad=1)
    optimizer = MergedAdamW([param])
    optimizer.step()
    stored = copy.deepcopy(optimizer.state_dict())
    stored["param_groups"][0]["amsgrad"] = True
    optimizer.load_state_dict(stored)
    optimizer.step()
    assert optimizer.state[param]["max_exp_avg_sq"] == optimizer.state[param]["exp_avg_sq"]
    del stored["state"][0]["exp_avg_sq"]
    with pytest.raises(ValueError, match=r"parameter 0 is incomplete: no \['exp_avg_sq'\]"):
        optimizer.load_state_dict(stored)
    assert optimizer.state[param]["step"] == 2


@pytest.mark.parametrize("steps", [0, torch.tensor(0), torch.zeros(1, dtype=F64)], ids=repr)
def test_a_count_can_be_set_by_hand(backend, steps):
    param = parameter([0.0], backend.device, F64, grad=1)
    optimizer = MergedAdamW([param], 1, (0.5, 0), 0, 0)
    optimizer.step()
    optimizer.state[param]["step"] = copy.deepcopy(steps)
    optimizer.step()
    assert (param.item(), optimizer.state[param]["step"].item()) == (-1 - 0.75 / 0.5, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must not be negative"),
        ({"betas": 0.9}, "betas must be two numbers, got 0.9"),
        ({"betas": (0.9, 0.9, 0.9)}, "betas must be two numbers"),
        ({"betas": (0.9, 1)}, r"betas must be at least 0 and below 1, got \(0.9, 1.0\)"),
        ({"betas": (-0.1, 0.9)}, "betas must be at least 0"),
        ({"betas": (math.nan, 0.9)}, "betas must be a finite number"),
        ({"eps": -1e-20}, "eps must not be negative"),
        ({"weight_decay": -1}, "weight_decay must not be negative"),
        ({"stochastic_rounding": True}, "also pass master_weights=False"),
    ],
)
def test_bad_options_are_refused_as_defaults_and_in_groups(options, message):
    with pytest.raises(ValueError, match=message):
        MergedAdamW([parameter(0.0)], **options)
    optimizer = MergedAdamW([parameter(0.0)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [parameter(0.0)], **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("stochastic", [False, True])
def test_a_captured_step_counts_and_draws_anew_when_replayed(stochastic):
    params = [parameter(torch.ones(5000), "cuda", BF16, grad=3) for _ in range(2)]
    lr, scale, found_inf = (torch.tensor(value, device="cuda") for value in (0.01, 2.0, 0.0))
    options = {"master_weights": not stochastic, "stochastic_rounding": stochastic}
    replayed, plain = (MergedAdamW([param], lr, max_grad_norm=1, **options) for param in params)
    for optimizer in (replayed, plain):
        optimizer.grad_scale, optimizer.found_inf = scale, found_inf
        optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed.step()
    for overflow in (0, 1, 0):
        found_inf.fill_(overflow)
        lr.mul_(0.5)
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            plain.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert replayed.state[params[0]]["step"].item() == 3
    assert_same_training(replayed, plain, atol=0)
