"""The optimizer takes what SGD takes, and loads whatever it saved."""

import copy
import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import OneCycleLR

from fusezoo.ops import merged_momentum_
from fusezoo.optim import MergedMomentum
from tests.optim.oracle import give_grads, parameter


@pytest.mark.parametrize("kind", [np.array, np.float32, torch.tensor, lambda v: np.array([v])])
def test_options_may_be_arrays(backend, kind):
    options = {"lr": 0.5, "momentum": 0.5, "dampening": 0.25, "weight_decay": 0.5}
    options |= {"rescale_grad": 2.0, "max_grad_norm": math.inf}
    param = parameter([2.0], backend.device, grad=1)
    optimizer = MergedMomentum([param], **{name: kind(value) for name, value in options.items()})
    with backend.runs("gradient_norm", "merged_momentum"):
        optimizer.step()  # The velocity is 2 + 1, and then 3 / 2 + 3 / 4 * (2 + 1 / 4).
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert param.item() == 2 - 3 / 2 - 3.1875 / 2


def test_the_function_takes_arrays():
    params = [torch.zeros(1), torch.zeros(1)]
    for lr in (np.array(1.0), np.array([2.0, 4.0])):
        merged_momentum_(params, [torch.ones(1)] * 2, [torch.zeros(1), torch.zeros(1)], lr)
    assert [param.item() for param in params] == [-3, -5]


def test_every_argument_of_sgd_is_taken():
    arguments = list(inspect.signature(torch.optim.SGD).parameters.values())[1:]
    param = parameter(1.0, grad=1)
    MergedMomentum([param], **{a.name: a.default for a in arguments} | {"lr": 1}).step()
    MergedMomentum([param], lr=1, fused=True).step()
    assert param.item() == -1
    with pytest.raises(ValueError, match="differentiable must be False"):
        MergedMomentum([param], differentiable=True)


@pytest.mark.parametrize("source", [MergedMomentum, torch.optim.SGD])
def test_a_schedule_that_ends_below_zero_loads_and_steps(source):
    param = parameter([0.0], dtype=torch.float64, grad=1)
    first = source([param], lr=1, momentum=0.9)
    scheduler = OneCycleLR(first, 1.0, total_steps=10, anneal_strategy="linear")
    for _ in range(10):
        first.step()
        scheduler.step()
    group = first.param_groups[0]
    assert group["lr"] < -1e-3
    second = MergedMomentum([param])
    second.load_state_dict(first.state_dict())
    velocity = group["momentum"] * first.state[param]["momentum_buffer"].item() + 1
    expected = param.item() - group["lr"] * velocity
    second.step()
    assert param.item() == pytest.approx(expected, rel=1e-14)


def test_a_negative_rate_that_no_scheduler_set_stops_the_step():
    optimizer = MergedMomentum([parameter(0.0, grad=1)])
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr must not be negative"):
        optimizer.step()


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 3)])
def test_a_resized_parameter_gets_a_new_master(backend, shape):
    param = parameter(torch.ones(3), backend.device, torch.bfloat16, grad=1)
    optimizer = MergedMomentum([param], lr=0.5, momentum=0)
    optimizer.step()
    param.data = param.new_full(shape, 4)
    param.grad = torch.ones_like(param)
    with backend.runs("merged_momentum"):
        optimizer.step()
    assert (param == 3.5).all()
    assert torch.equal(optimizer.state[param]["master_param"], param.float())


def test_a_velocity_that_no_longer_fits_is_named():
    param = parameter([1.0], grad=1)
    optimizer = MergedMomentum([param])
    optimizer.step()
    param.data = torch.ones(4, dtype=torch.float64)
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"velocities\[0\] must have its parameter's shape \(4,\)"):
        optimizer.step()


def test_state_loads_before_a_lazy_module_has_a_shape():
    def step(model, optimizer):
        model(torch.ones(1, 3)).sum().backward()
        optimizer.step()
        return optimizer.state[model.weight]["momentum_buffer"]

    trained, lazy = torch.nn.Linear(3, 1), torch.nn.LazyLinear(1)
    first, second = (MergedMomentum(m.parameters(), momentum=0.5) for m in (trained, lazy))
    step(trained, first)
    second.load_state_dict(first.state_dict())
    assert step(lazy, second).tolist() == [[1.5] * 3]


EVENTS = st.one_of(
    st.just(("step", None)),
    st.tuples(st.just("dtype"), st.sampled_from([torch.bfloat16, torch.float32, torch.float64])),
    st.tuples(st.just("resize"), st.integers(0, 4)),
    st.tuples(
        st.sampled_from(["lr", "momentum", "dampening", "weight_decay", "max_grad_norm"]),
        st.sampled_from([0, 0.5, -0.01, math.inf, np.array(0.25), torch.tensor(0.25)]),
    ),
    st.tuples(st.sampled_from(["nesterov", "maximize", "master_weights"]), st.booleans()),
)


def stepped_or_refused(optimizer):
    try:
        optimizer.step()
    except ValueError as error:
        return str(error)
    return optimizer.param_groups[0]["params"][0].tolist()


@given(st.lists(EVENTS, max_size=8))
def test_whatever_it_saved_it_loads_and_then_does_the_same(events):
    param = parameter(torch.ones(3), dtype=torch.bfloat16, grad=1)
    first = MergedMomentum([param], lr=0.1)
    first.step()
    group = first.param_groups[0]
    for name, value in events:
        param.grad = None
        if name == "dtype":
            param.data = param.data.to(value)
        elif name == "resize":
            param.data, group["momentum"] = param.new_ones(value), 0
        elif name == "step":
            give_grads([param])
            stepped_or_refused(first)
        elif name != "momentum" or len(param) == 3:
            group[name] = value
    twin = copy.deepcopy(param)
    second = MergedMomentum([twin], master_weights=group["master_weights"])
    second.load_state_dict(first.state_dict())
    give_grads([param], [twin])
    assert stepped_or_refused(second) == stepped_or_refused(first)
