"""Two gloo processes on this machine, each of which checks its shards against one process."""

import copy
from functools import partial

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
from fusezoo.optim import MergedAdamW, MergedMomentum
from tests.optim.oracle import give_grads, parameter
from tests.optim.ranks import on_two_ranks

OPTIONS = {"lr": 0.1, "weight_decay": 0.1, "max_grad_norm": 0.5}
KINDS = partial(MergedMomentum, nesterov=True), partial(MergedAdamW, eps=0.1, amsgrad=True)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_same_step(sharded, single, **tolerances):
    before = native.kernel_calls()
    sharded.step()
    kernel = "merged_adamw" if isinstance(sharded, MergedAdamW) else "merged_momentum"
    assert (native.kernel_calls() - before)[kernel, native.backend()] == 1
    single.step()
    torch.testing.assert_close(sharded.grad_norm, single.grad_norm, rtol=1e-6, atol=0)
    ours, theirs = (optimizer.param_groups[0]["params"] for optimizer in (sharded, single))
    torch.testing.assert_close([whole(param) for param in ours], theirs, **tolerances)


def check_fsdp(kind, mesh):
    # Five rows split unevenly, and a single row leaves the second rank an empty shard.
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)).double()
    twin = fully_shard(copy.deepcopy(model), mesh=mesh)
    single, sharded = (kind(m.parameters(), **OPTIONS) for m in (model, twin))
    for layout in (StateDictOptions(), StateDictOptions(full_state_dict=True), None):
        batch = torch.randn(2, 4, 3, dtype=torch.float64)
        model(batch).square().mean().backward()
        twin(batch[dist.get_rank()]).square().mean().backward()
        check_same_step(sharded, single, rtol=0, atol=1e-14)
        model.zero_grad()
        twin.zero_grad()
        if layout is not None:
            stored = get_optimizer_state_dict(twin, sharded, options=layout)
            sharded = kind(twin.parameters())
            set_optimizer_state_dict(twin, sharded, stored, options=layout)


def check_mixed_placements(kind, mesh, dtype, offload):
    """Replicated and plain tensors count once in the norm, and partial gradients are summed."""
    params = [parameter(torch.randn(3, 5), dtype=dtype) for _ in range(4)]
    twins = [
        torch.nn.Parameter(distribute_tensor(param.detach().clone(), mesh, [place]))
        for param, place in zip(params, (Shard(0), Shard(1), Replicate()), strict=False)
    ] + [parameter(params[3])]
    single, sharded = (kind(p, **OPTIONS, offload=offload) for p in (params, twins))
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


def check_stochastic_rounding(mesh):
    """Replicas stay the same although each rank has its own seed, and shards resume exactly."""
    torch.manual_seed(dist.get_rank())
    rounding = partial(MergedAdamW, master_weights=False, stochastic_rounding=True)
    replica = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 9).bfloat16())
    sharded, resumed = (fully_shard(copy.deepcopy(replica.module), mesh=mesh) for _ in range(2))
    start = replica.module.weight.clone()
    optimizers = {model: rounding(model.parameters()) for model in (replica, sharded, resumed)}
    for _ in range(3):
        batch = torch.randn(4, 40).bfloat16()
        for model, optimizer in optimizers.items():
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        layout = StateDictOptions(full_state_dict=True)
        stored = get_optimizer_state_dict(resumed, optimizers[resumed], options=layout)
        optimizers[resumed] = rounding(resumed.parameters(), seed=1)
        set_optimizer_state_dict(resumed, optimizers[resumed], stored, options=layout)
    weights = [torch.empty_like(start) for _ in range(2)]
    dist.all_gather(weights, replica.module.weight.detach())
    assert torch.equal(*weights)
    assert not torch.equal(weights[0], start)
    assert torch.equal(whole(sharded.weight), whole(resumed.weight))
    torch.testing.assert_close(whole(sharded.weight), weights[0], rtol=2**-5, atol=1e-4)


def check_all():
    mesh = dist.init_device_mesh("cpu", (2,))
    for kind in KINDS:
        check_fsdp(kind, mesh)
        check_mixed_placements(kind, mesh, torch.float32, offload=False)
        check_mixed_placements(kind, mesh, torch.bfloat16, offload=True)
    check_stochastic_rounding(mesh)


def test_shards_follow_one_process(tmp_path):
    on_two_ranks(check_all, tmp_path)
