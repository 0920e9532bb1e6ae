"""Under each wrapper that shows an optimizer part of a model, clipping is global or refused."""

import copy

import pytest
import torch
from torch.distributed._shard.sharded_optim import ShardedOptimizer
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.distributed.optim.optimizer import _LocalOptimizer

from fusezoo.optim import MergedMomentum
from tests.optim.oracle import give_grads, parameter
from tests.optim.ranks import on_two_ranks


def check_zero_by_hand():
    params = [parameter([0.0], grad=grad) for grad in (30, 40)]
    zero = ZeroRedundancyOptimizer(params, MergedMomentum, lr=1, max_grad_norm=1)
    zero.step()
    assert zero.optim.grad_norm == 50
    assert [param.item() for param in params] == pytest.approx([-0.6, -0.8])


def check_zero_follows_one_process(bucket_view):
    """With groups of their own, an option that comes late, and a rank that has nothing to do."""
    params = [parameter(torch.randn(n), dtype=torch.float64) for n in (9, 5, 3, 2)]
    twins = copy.deepcopy(params)

    def groups(tensors):
        return [{"params": tensors[:2], "rescale_grad": 3.0}, {"params": tensors[2:3]}]

    single = MergedMomentum(groups(params), lr=0.1)
    zero = ZeroRedundancyOptimizer(
        groups(twins), lambda *a, **k: MergedMomentum(*a, **k), None, bucket_view, lr=0.1
    )
    for step in range(4):
        for optimizer, tensors in ((single, params), (zero, twins)):
            optimizer.param_groups[0]["max_grad_norm"] = 0.5 if step else None
            if step == 2:
                optimizer.add_param_group({"params": tensors[3:], "max_grad_norm": 0.25})
            optimizer.zero_grad()
        used = 1 if step == 1 else 4
        give_grads(params[:used], twins[:used])
        single.step()
        zero.step()
        torch.testing.assert_close(twins, params, rtol=0, atol=1e-14)


def check_first_fsdp(use_orig_params):
    model = torch.nn.Linear(3, 2)
    early = MergedMomentum(model.parameters(), max_grad_norm=1)
    cpu = torch.device("cpu")
    wrapped = FullyShardedDataParallel(model, device_id=cpu, use_orig_params=use_orig_params)
    with pytest.raises(ValueError, match="max_grad_norm must be None under FullyShardedData"):
        MergedMomentum(wrapped.parameters(), max_grad_norm=1)

    late = MergedMomentum(wrapped.parameters(), lr=1)
    wrapped(torch.ones(1, 3)).sum().backward()
    late.step()
    before = [param.clone() for param in wrapped.parameters()]
    late.param_groups[0]["max_grad_norm"] = 1
    for optimizer in (late, late, early) if use_orig_params else (late,):
        with pytest.raises(ValueError, match="call its clip_grad_norm_"):
            optimizer.step()
    assert all(map(torch.equal, before, wrapped.parameters()))


def check_all():
    check_zero_by_hand()
    for flag in (False, True):
        check_zero_follows_one_process(flag)
        check_first_fsdp(flag)


def test_zero_clips_globally_and_the_first_fsdp_is_refused(tmp_path):
    on_two_ranks(check_all, tmp_path)


class LocalReference:
    def __init__(self, tensor):
        self.local_value = lambda: tensor


WRAPPERS = {
    "in backward": lambda p, **k: _apply_optimizer_in_backward(MergedMomentum, p, k),
    "ShardedOptimizer": lambda p, **k: ShardedOptimizer(dict(enumerate(p)), MergedMomentum, **k),
    # What DistributedOptimizer builds on each worker.
    "DistributedOptimizer": lambda p, **k: _LocalOptimizer(
        MergedMomentum, map(LocalReference, p), **k
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_with_no_way_to_the_norm_is_refused_only_when_clipping(name):
    WRAPPERS[name]([parameter(0.0), parameter(0.0)], lr=1)
    with pytest.raises(ValueError, match=f"max_grad_norm must be None under .*{name}"):
        WRAPPERS[name]([parameter(0.0), parameter(0.0)], max_grad_norm=1)
