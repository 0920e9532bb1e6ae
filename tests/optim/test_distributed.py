"""Two gloo processes on this machine, each of which checks its shards against one process."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from fusezoo.ops._core import native
from fusezoo.optim import MergedMomentum
from tests.optim.oracle import give_grads, parameter
from tests.optim.ranks import on_two_ranks

OPTIONS = {"lr": 0.1, "nesterov": True, "weight_decay": 0.1, "max_grad_norm": 0.5}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_same_step(sharded, single, **tolerances):
    before = native.kernel_calls()
    sharded.step()
    assert (native.kernel_calls() - before)["merged_momentum", native.backend()] == 1
    single.step()
    torch.testing.assert_close(sharded.grad_norm, single.grad_norm, rtol=1e-6, atol=0)
    ours, theirs = (optimizer.param_groups[0]["params"] for optimizer in (sharded, single))
    torch.testing.assert_close([whole(param) for param in ours], theirs, **tolerances)


def check_fsdp(mesh):
    # Five rows split unevenly, and a single row leaves the second rank an empty shard.
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)).double()
    twin = fully_shard(copy.deepcopy(model), mesh=mesh)
    single, sharded = (MergedMomentum(m.parameters(), **OPTIONS) for m in (model, twin))
    for layout in (StateDictOptions(), StateDictOptions(full_state_dict=True), None):
        batch = torch.randn(2, 4, 3, dtype=torch.float64)
        model(batch).square().mean().backward()
        twin(batch[dist.get_rank()]).square().mean().backward()
        check_same_step(sharded, single, rtol=0, atol=1e-14)
        model.zero_grad()
        twin.zero_grad()
        if layout is not None:
            stored = get_optimizer_state_dict(twin, sharded, options=layout)
            sharded = MergedMomentum(twin.parameters())
            set_optimizer_state_dict(twin, sharded, stored, options=layout)


def check_mixed_placements(mesh, dtype, offload):
    """Replicated and plain tensors count once in the norm, and partial gradients are summed."""
    params = [parameter(torch.randn(3, 5), dtype=dtype) for _ in range(4)]
    twins = [
        torch.nn.Parameter(distribute_tensor(param.detach().clone(), mesh, [place]))
        for param, place in zip(params, (Shard(0), Shard(1), Replicate()), strict=False)
    ] + [parameter(params[3])]
    single, sharded = (MergedMomentum(p, **OPTIONS, offload=offload) for p in (params, twins))
    for _ in range(2):
        give_grads(params)
        for param, twin in zip(params[:2], twins, strict=False):
            twin.grad = distribute_tensor(param.grad, mesh, twin.placements)
        twins[2].grad = DTensor.from_local(params[2].grad / 2, mesh, [Partial()])
        twins[3].grad = params[3].grad
        version = twins[0]._version
        check_same_step(sharded, single)
        assert twins[0]._version > version
        sharded.load_state_dict(single.state_dict())


def check_all():
    mesh = dist.init_device_mesh("cpu", (2,))
    check_fsdp(mesh)
    check_mixed_placements(mesh, torch.float32, offload=False)
    check_mixed_placements(mesh, torch.bfloat16, offload=True)


def test_shards_follow_one_process(tmp_path):
    on_two_ranks(check_all, tmp_path)
