import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fusezoo.ops._core import native, private
from fusezoo.optim import MergedMomentum
from tests.optim.oracle import give_grads, lazy_device, parameter, twins


@given(
    momentum=st.sampled_from([0, 0.5, 0.9]),
    dampening=st.sampled_from([0, 0.25, 1]),
    weight_decay=st.sampled_from([0, 0.1]),
    nesterov=st.booleans(),
    maximize=st.booleans(),
    missing=st.lists(st.sets(st.integers(0, 3), max_size=2), min_size=3, max_size=3),
)
def test_follows_sgd(backend, momentum, dampening, weight_decay, nesterov, maximize, missing):
    options = (0.1, momentum, dampening, weight_decay, nesterov and momentum > 0 and not dampening)
    ours, theirs = twins(backend.device)
    optimizers = [
        kind([{"params": p[:2]}, {"params": p[2:], "lr": 0.3}], *options, maximize=maximize)
        for kind, p in ((MergedMomentum, ours), (torch.optim.SGD, theirs))
    ]
    for absent in missing:
        give_grads(ours, theirs)
        for index in absent:
            ours[index].grad = theirs[index].grad = None
        with backend.runs("merged_momentum"):
            for optimizer in optimizers:
                optimizer.step()
    states = [optimizer.state_dict()["state"] for optimizer in optimizers]
    torch.testing.assert_close(
        (ours, states[0]), (theirs, states[1]), rtol=0, atol=1e-14, check_device=False
    )


def test_a_step_is_one_kernel_call_for_each_group(kernel_backend):
    params = [parameter(torch.ones(5), kernel_backend.device, grad=1) for _ in range(6)]
    optimizer = MergedMomentum([{"params": params[:3]}, {"params": params[3:]}], max_grad_norm=1)
    name = kernel_backend.name
    for _ in range(2):
        before = native.kernel_calls()
        optimizer.step()
        ran = native.kernel_calls() - before
        assert ran == {("gradient_norm", name): 1, ("merged_momentum", name): 2}


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_a_scheduler_drives_lr_and_momentum(backend, tensor_lr):
    ours, theirs = twins(backend.device)
    lr = torch.tensor(0.1, dtype=torch.float64, device=backend.device) if tensor_lr else 0.1
    optimizers = [MergedMomentum(ours, lr), torch.optim.SGD(theirs, 0.1, 0.9)]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, 0.5, total_steps=8) for o in optimizers]
    for _ in range(7):
        give_grads(ours, theirs)
        for stepper in optimizers + schedules:
            stepper.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-14, check_device=False)


@pytest.mark.parametrize(
    ("register", "seen"),
    [
        (MergedMomentum.register_step_pre_hook, 3),
        (MergedMomentum.register_step_post_hook, 1.5),
        (lambda _, hook: register_optimizer_step_pre_hook(hook), 3),
        (lambda _, hook: register_optimizer_step_post_hook(hook), 1.5),
    ],
)
def test_closure_and_each_kind_of_hook(register, seen):
    param, events = parameter(3.0), []
    optimizer = MergedMomentum([("weight", param)], lr=0.25)

    def closure():
        loss = param * param
        loss.backward()
        return loss

    with torch.no_grad(), register(optimizer, lambda *_: events.append(param.item())):
        assert optimizer.step(closure) == 9
    assert events == [seen]


def test_a_step_and_its_hooks_survive_the_loss_of_private_torch_names(monkeypatch):
    monkeypatch.setattr(private, "_optimizers", object())
    param = parameter(3.0, grad=4)
    MergedMomentum([param], lr=0.25).step()
    events = []
    with register_optimizer_step_post_hook(lambda *_: events.append(param.item())):
        MergedMomentum([param], lr=0.25).step()
    assert events == [1]


def test_the_profiler_sees_the_step():
    optimizer = MergedMomentum([parameter(0.0, grad=1)])
    with torch.profiler.profile() as profile:
        optimizer.step()
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#MergedMomentum.step", "fusezoo::try_merged_momentum_"} <= names


@pytest.mark.parametrize("reset", [dict.clear, lambda state: state.update(momentum_buffer=None)])
def test_momentum_can_be_reset_as_in_sgd(reset):
    param = parameter(0.0, grad=1)
    optimizer = MergedMomentum([param], lr=1, dampening=0.5)
    optimizer.step()
    reset(optimizer.state[param])
    optimizer.step()
    assert param.item() == -2


def test_nesterov_and_clipping_leave_the_gradient_alone(backend):
    param = parameter(torch.ones(20), backend.device, grad=3)
    optimizer = MergedMomentum([param], 1, nesterov=True, weight_decay=1, max_grad_norm=1)
    optimizer.step()
    optimizer.step()
    assert param.grad.tolist() == [3] * 20


def test_a_step_between_forward_and_backward_is_an_error(backend):
    param = parameter(torch.ones(4), backend.device, grad=1)
    loss = (param * param).sum()
    MergedMomentum([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sparse_gradients_act_as_dense_ones(backend, momentum):
    weights = torch.randn(5, 3, dtype=torch.float64)
    sparse, dense = (parameter(weights, backend.device) for _ in range(2))
    optimizers = [MergedMomentum([p], 0.1, momentum, max_grad_norm=2) for p in (sparse, dense)]
    for rows in ([1, 3, 1], [0], [4, 4]):
        sparse.grad = dense.grad = None
        for param in (sparse, dense):
            indices = torch.tensor(rows, device=backend.device)
            torch.nn.functional.embedding(indices, param, sparse=param is sparse).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert not torch.equal(sparse.cpu(), weights)
    torch.testing.assert_close(sparse, dense, rtol=0, atol=1e-14)


def test_complex_parameters(backend):
    param = parameter([1 + 2j], backend.device)
    param.grad = torch.tensor([3 - 4j], device=backend.device).conj()
    optimizer = MergedMomentum([param], lr=1, momentum=0.5, max_grad_norm=10)
    with backend.runs("gradient_norm", "merged_momentum"):
        optimizer.step()
        optimizer.step()
    assert (param.item(), optimizer.grad_norm.item()) == (1 + 2j - 2.5 * (3 + 4j), 5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_steps_add_up_in_the_master(backend, dtype):
    wide, narrow, bare = (
        parameter(torch.ones(17), backend.device, kind, grad=1)
        for kind in (torch.float32, dtype, torch.bfloat16)
    )
    groups = [{"params": [wide, narrow]}, {"params": [bare], "master_weights": False}]
    optimizer = MergedMomentum(groups, lr=1e-3, momentum=0)
    with backend.runs("merged_momentum"):
        for _ in range(100):
            optimizer.step()
    assert wide.tolist() == pytest.approx([0.9] * 17, abs=1e-5)
    assert list(optimizer.state) == [narrow]
    assert torch.equal(optimizer.state[narrow]["master_param"], wide)
    assert torch.equal(narrow, torch.full_like(narrow, 0.9))
    assert bare.tolist() == [1] * 17


@pytest.mark.parametrize("offload", [False, True])
def test_an_edited_parameter_overrules_its_master(backend, offload):
    param = parameter([1.0, 1.0, 1.0], backend.device, torch.bfloat16, grad=[1, 1, math.nan])
    optimizer = MergedMomentum([param], lr=2**-12, momentum=0, offload=offload)
    optimizer.step()
    param.data[1:] = 4  # through .data, so that no version counter tells
    param.grad.fill_(1)
    optimizer.step()
    master = optimizer.state[param]["master_param"]
    assert master.tolist() == [1 - 2**-11, 4 - 2**-12, 4 - 2**-12]


def test_state_follows_a_model_that_changes_dtype_or_layout(backend):
    model = torch.nn.Conv2d(2, 2, 2, bias=False, device=backend.device)
    torch.nn.init.zeros_(model.weight)
    grad = torch.arange(16.0, device=backend.device).view(2, 2, 2, 2)
    model.weight.grad = grad.clone()
    optimizer = MergedMomentum(model.parameters(), lr=1, momentum=1)
    changes = [{}, {"dtype": torch.bfloat16}, {"dtype": torch.float64}]
    for step, change in enumerate([*changes, {"memory_format": torch.channels_last}], 1):
        model.to(**change)
        with backend.runs("merged_momentum"):
            optimizer.step()
        state = optimizer.state[model.weight]
        assert ("master_param" in state) == (model.weight.dtype == torch.bfloat16)
        assert torch.equal(state["momentum_buffer"], step * grad)
    assert torch.equal(model.weight, -10 * grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("device", ["lazy", "cuda"])
def test_another_device_is_updated_in_place(device, offload, dtype):
    device = lazy_device() if device == "lazy" else device
    param = parameter(torch.ones(2, 3), device, dtype, grad=1)
    optimizer = MergedMomentum([param], 0.25, 0.5, max_grad_norm=10, offload=offload)
    optimizer.step()
    aliases = {key: tensor[1] for key, tensor in optimizer.state[param].items()}
    aliases["param"] = param.detach()[1]
    before = native.kernel_calls()
    optimizer.step()

    ran = native.kernel_calls() - before
    assert ran["merged_momentum", native.backend("cpu")] == offload
    assert all(tensor.is_cpu == offload for tensor in optimizer.state[param].values())
    for key, alias in aliases.items():
        assert alias.cpu().tolist() == [1.5 if key == "momentum_buffer" else 0.375] * 3


def test_same_bits_for_any_thread_count(kernel_backend):
    results, threads_before = [], torch.get_num_threads()
    values = [torch.randn(2, size) for size in (5, 40_001, 300, 9_000)]
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            params = [parameter(weight, kernel_backend.device, grad=g) for weight, g in values]
            optimizer = MergedMomentum(params, 0.1, weight_decay=0.1, max_grad_norm=1)
            optimizer.step()
            results.append([optimizer.grad_norm, *params])
    finally:
        torch.set_num_threads(threads_before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_compiled_step_runs_the_kernels_and_does_not_recompile():
    param = parameter(torch.zeros(4), grad=1)
    optimizer = MergedMomentum([param], lr=1, momentum=0, max_grad_norm=3)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    before = native.kernel_calls()
    step()
    optimizer.param_groups[0]["lr"] = 2
    with torch.compiler.set_stance("fail_on_recompile"):
        step()
    assert (native.kernel_calls() - before)["merged_momentum", native.backend()] == 2
    assert (param.tolist(), optimizer.grad_norm.item()) == ([-3] * 4, 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_goes_on_by_itself(duplicate):
    param = parameter(0.0, grad=1)
    optimizer = MergedMomentum([param], lr=1, momentum=0.5)
    optimizer.step()
    other = duplicate(optimizer)
    (twin,) = other.param_groups[0]["params"]
    twin.grad = torch.ones(())
    other.step()
    assert (param.item(), twin.item()) == (-1, -2.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": math.nan}, "lr must be a finite number"),
        ({"lr": -1}, "lr must not be negative"),
        ({"lr": torch.tensor(-1.0)}, "lr must not be negative"),
        ({"lr": torch.ones(2)}, "lr must hold one value"),
        ({"momentum": -0.5}, "momentum must not be negative"),
        ({"weight_decay": math.inf}, "weight_decay must be a finite number"),
        ({"dampening": math.nan}, "dampening must be a finite number"),
        ({"rescale_grad": math.nan}, "rescale_grad must be a finite number"),
        ({"max_grad_norm": 0}, "max_grad_norm must be positive or None"),
        ({"max_grad_norm": math.nan}, "max_grad_norm must be a finite number"),
        ({"nesterov": True, "momentum": 0}, "nesterov needs a positive momentum"),
        ({"nesterov": True, "dampening": 0.1}, "and no dampening"),
    ],
)
def test_bad_options_are_refused_as_defaults_and_in_groups(options, message):
    with pytest.raises(ValueError, match=message):
        MergedMomentum([parameter(0.0)], **options)
    optimizer = MergedMomentum([parameter(0.0)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [parameter(0.0)], **options})
    assert len(optimizer.param_groups) == 1


def test_an_option_that_turns_bad_stops_the_step_before_any_group_moves():
    params = [parameter(0.0, grad=1) for _ in range(2)]
    optimizer = MergedMomentum([{"params": [param]} for param in params])
    optimizer.param_groups[1]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr must be a finite number"):
        optimizer.step()
    assert params[0].item() == 0


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_twice_is_refused():
    param = parameter(0.0)
    with pytest.raises(ValueError, match="appears twice"):
        MergedMomentum([param, param])
    with pytest.raises(ValueError, match="more than one parameter group"):
        MergedMomentum([{"params": [param]}, {"params": [param]}])


def test_frozen_integer_and_lazy_parameters_are_no_obstacle():
    model = torch.nn.LazyLinear(1, bias=False)
    frozen = torch.nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    optimizer = MergedMomentum([frozen, *model.parameters()], lr=1)
    model(torch.ones(2)).backward()
    expected = model.weight - 1
    optimizer.step()
    assert torch.equal(model.weight, expected)
