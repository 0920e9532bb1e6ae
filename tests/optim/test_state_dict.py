import copy

import pytest
import torch

from fusezoo.optim import MergedMomentum
from tests.optim.oracle import give_grads, parameter, through_a_file


def stepped(kind, params, **options):
    optimizer = kind(params, lr=0.1, momentum=0.9, **options)
    give_grads(params)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("source", "target"), [(torch.optim.SGD, MergedMomentum), (MergedMomentum, torch.optim.SGD)]
)
def test_moves_both_ways(source, target):
    params = [parameter(torch.randn(n), dtype=torch.float64) for n in (3, 20)]
    first = stepped(source, params, dampening=0.5, weight_decay=0.1, maximize=True)
    twins = [parameter(param) for param in params]
    second = target(twins, lr=5)
    second.load_state_dict(through_a_file(first.state_dict()))
    give_grads(params, twins)
    first.step()
    second.step()
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-14)


def test_resuming_16_bit_training_gives_the_same_bits(backend):
    params = [parameter(torch.randn(40), backend.device, torch.bfloat16)]
    first = stepped(MergedMomentum, params, max_grad_norm=0.7)
    twins = [parameter(torch.zeros(40), backend.device, torch.bfloat16)]
    second = MergedMomentum(twins)
    second.load_state_dict(through_a_file(first.state_dict()))
    twins[0].data.copy_(params[0])  # the model's weights may come after the optimizer's state
    give_grads(params, twins)
    first.step()
    second.step()
    results = [(params, first.state[params[0]]), (twins, second.state[twins[0]])]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_stored_format_loads_unrounded_and_copied():
    values = torch.tensor([1.001])
    group = {"lr": 0.5, "momentum": 0.9, "dampening": 0, "weight_decay": 0, "nesterov": False}
    group |= {"maximize": False, "rescale_grad": 1.0, "max_grad_norm": None}
    group |= {"master_weights": True, "offload": False, "params": [0]}
    stored = {
        "state": {0: {"momentum_buffer": values, "master_param": values}},
        "param_groups": [group],
    }
    original = copy.deepcopy(stored)
    optimizer = MergedMomentum([parameter([1.0], dtype=torch.bfloat16, grad=1)])
    optimizer.load_state_dict(stored)
    assert optimizer.state_dict() == original
    optimizer.step()
    assert stored == original


def test_contiguous_state_serves_a_channels_last_model(backend):
    plain = parameter(torch.randn(2, 3, 4, 5), backend.device)
    first = stepped(MergedMomentum, [plain])
    reordered = parameter(plain.contiguous(memory_format=torch.channels_last), backend.device)
    second = MergedMomentum([reordered])
    second.load_state_dict(first.state_dict())
    assert second.state[reordered]["momentum_buffer"].stride() == reordered.stride()
    reordered.grad = plain.grad.contiguous(memory_format=torch.channels_last)
    with backend.runs("merged_momentum"):
        first.step()
        second.step()
    assert torch.equal(plain, reordered)


def test_sparse_and_missing_velocities_of_sgd_load():
    params = [parameter([0.0, 0.0], grad=0) for _ in range(2)]
    stored = torch.optim.SGD(params, lr=1, momentum=0.5).state_dict()
    velocities = [torch.tensor([0, 2.0]).to_sparse(), None]
    stored["state"] = {i: {"momentum_buffer": velocity} for i, velocity in enumerate(velocities)}
    optimizer = MergedMomentum(params)
    optimizer.load_state_dict(stored)
    optimizer.step()
    assert [param.tolist() for param in params] == [[0, -1], [0, 0]]


def test_options_that_sgd_lacks_and_those_of_this_machine_stay():
    params = [parameter([1.0], dtype=torch.bfloat16)]
    optimizer = MergedMomentum(params, max_grad_norm=2, master_weights=False, offload=True)
    optimizer.load_state_dict(stepped(torch.optim.SGD, params).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm"] == 2
    optimizer.load_state_dict(stepped(MergedMomentum, params, max_grad_norm=3).state_dict())
    group = optimizer.param_groups[0]
    assert (group["max_grad_norm"], group["master_weights"], group["offload"]) == (3, False, True)
    assert list(optimizer.state[params[0]]) == ["momentum_buffer"]


@pytest.mark.parametrize(
    ("kind", "shapes", "lr", "message"),
    [
        (torch.optim.SGD, [2, (3, 2)], 1, r"of parameter 1 must have shape \(2, 3\), got \(3, 2\)"),
        (torch.optim.SGD, [2], 1, r"groups of \[2\] tensors, got \[1\]"),
        (torch.optim.SGD, [2, (2, 3)], -1, "lr must not be negative"),
        (torch.optim.RMSprop, [2, (2, 3)], 1, "not from SGD or MergedMomentum"),
    ],
)
def test_a_refused_state_dict_changes_nothing(kind, shapes, lr, message):
    stored = stepped(kind, [parameter(torch.ones(shape)) for shape in shapes]).state_dict()
    stored["param_groups"][0]["lr"] = lr
    optimizer = stepped(MergedMomentum, [parameter(torch.ones(shape)) for shape in (2, (2, 3))])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(stored)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_load_hooks_see_the_state():
    param, seen = parameter(0.0), []
    optimizer = stepped(MergedMomentum, [param])
    replacement = {"state": {0: {"momentum_buffer": torch.tensor(7.0)}}}
    optimizer.register_load_state_dict_pre_hook(lambda _, stored: stored | replacement)
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(dict(o.state[param])))
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [{"momentum_buffer": 7}] * 2
