"""Optimizer state and pickled models of each release go on as they would have then."""

import copy
import pickle

import pytest
import torch

from fusezoo.layers import swap
from fusezoo.optim import MergedMomentum
from tests.release import label, stored, workloads


def from_state_dict(folder):
    before = torch.load(folder / "before.pt", weights_only=True)
    params = before["params"]
    optimizer = MergedMomentum([{"params": params[:2]}, {"params": params[2:]}])
    optimizer.load_state_dict(before["state_dict"])
    return optimizer


def from_pickle(folder):
    return torch.load(folder / "pickled.pt", weights_only=False)


@pytest.mark.parametrize("load", [from_state_dict, from_pickle])
@pytest.mark.parametrize("folder", stored("optimizer"), ids=label)
def test_an_optimizer_opens_whole_and_goes_on(folder, load):
    before, after = (torch.load(folder / f"{n}.pt", weights_only=True) for n in ("before", "after"))
    optimizer = load(folder)
    state = optimizer.state_dict()
    torch.testing.assert_close(state["state"], before["state_dict"]["state"], rtol=0, atol=0)
    for group, old in zip(state["param_groups"], before["state_dict"]["param_groups"], strict=True):
        assert {key: group[key] for key in old} == old

    workloads.take_steps(optimizer)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    torch.testing.assert_close(params, after["params"])
    torch.testing.assert_close(optimizer.state_dict()["state"], after["state_dict"]["state"])


def swapped_again(model):
    swap(model)
    return model


def pickled_again(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("treat", [lambda m: m, copy.deepcopy, pickled_again, swapped_again])
@pytest.mark.parametrize("path", stored("models/*.pt"), ids=label)
def test_a_pickled_model_is_right_and_still_fused(path, treat):
    record = torch.load(path, weights_only=False)
    model = treat(record["model"])
    found = workloads.results(model, record["inputs"])
    assert found.keys() == record["float64"].keys()
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor = 1e-6 * max(tensor.norm() for tensor in record["float64"].values())
    for name, expected in record["float64"].items():
        assert (found[name] - expected).norm() <= 1e-4 * expected.norm() + floor, name
    assert workloads.kernels_in_training(model, record["inputs"]) >= set(record["kernels"])
