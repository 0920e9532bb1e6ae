import math
from functools import partial
from itertools import combinations

import pytest
import torch

from fusezoo.ops._core import native
from fusezoo.optim import MergedAdamW
from tests.optim.oracle import LAYOUTS, give_grads, lazy_device, parameter, through_a_file

BF16 = torch.bfloat16
MOMENTS = ("exp_avg", "exp_avg_sq")

Rounding = partial(MergedAdamW, master_weights=False, stochastic_rounding=True, weight_decay=0)


def everything(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return params, optimizer.state_dict()["state"]


def assert_same_bits(one, other):
    results = everything(one), everything(other)
    torch.testing.assert_close(*results, rtol=0, atol=0, check_device=False)


def test_state_takes_four_bytes_and_wider_parameters_are_left_alone(backend):
    narrow, wide, plain = (
        parameter(torch.ones(99), backend.device, dtype, grad=0.3)
        for dtype in (BF16, torch.float32, torch.float32)
    )
    optimizer = Rounding([narrow, wide])
    with backend.runs("merged_adamw"):
        optimizer.step()
    MergedAdamW([plain], weight_decay=0).step()
    assert sum(tensor.nbytes for tensor in optimizer.state[narrow].values()) == 4 * 99 + 4
    assert torch.equal(wide, plain)


@pytest.mark.parametrize("grad_dtype", [BF16, torch.float32])
@pytest.mark.parametrize("sign", [1, -1])
def test_each_tensor_goes_to_a_neighbour_without_bias_and_on_its_own(backend, sign, grad_dtype):
    count = 20_001
    param = parameter(torch.full((count,), 1.5 * sign), backend.device, BF16)
    param.grad_dtype = grad_dtype
    param.grad = torch.full_like(param, 3, dtype=grad_dtype)
    optimizer = Rounding([param], lr=0.003, amsgrad=True)
    with backend.runs("merged_adamw"):
        optimizer.step()
    state = optimizer.state[param]
    assert torch.equal(state["max_exp_avg_sq"], state["exp_avg_sq"])

    rounded = [tensor.detach().cpu().double() for tensor in (param, *map(state.get, MOMENTS))]
    for values, exact in zip(rounded, (1.5 * sign - 0.003, 0.3, 0.009), strict=True):
        spacing = 2.0 ** (math.floor(math.log2(abs(exact))) - 7)
        below = math.floor(exact / spacing) * spacing
        assert values.unique().tolist() == [below, below + spacing]
        assert values.mean() == pytest.approx(exact, abs=2 * spacing / count**0.5)
    rounded.append(rounded[0].roll(1))
    assert (torch.stack(rounded).corrcoef() - torch.eye(4)).abs().max() < 4 / count**0.5


def test_draws_differ_by_step_parameter_group_and_seed(backend):
    def draws(seed):
        params = [parameter(torch.ones(4096), backend.device, BF16, grad=1) for _ in range(3)]
        groups = [{"params": params[:2]}, {"params": params[2:]}]
        optimizer = Rounding(groups, lr=2**-9, betas=(0, 0), seed=seed)
        for _ in range(2):
            optimizer.step()
            yield from ((param == 1).cpu() for param in params)
            for param in params:
                param.data.fill_(1)

    for one, other in combinations([*draws(0), *draws(1), *draws(2**32)], 2):
        assert 0.465 < (one == other).float().mean() < 0.535


def test_steps_and_a_second_moment_below_the_spacing_add_up(backend):
    """Rounded to nearest, the parameter would stay at 1 and the second moment never decay."""
    param = parameter(torch.ones(512), backend.device, BF16, grad=1)
    optimizer = Rounding([param])
    for _ in range(100):
        optimizer.step()
    assert param.double().mean().item() == pytest.approx(0.9, abs=3e-3)
    param.grad.zero_()
    for _ in range(200):
        optimizer.step()
    square = optimizer.state[param]["exp_avg_sq"].double().mean().item()
    assert square == pytest.approx((1 - 0.999**100) * 0.999**200, rel=0.01)


def test_nan_and_infinity_stay_and_nothing_finite_becomes_infinite(backend):
    largest = torch.finfo(BF16).max
    values = torch.tensor([largest, -largest, math.inf, -math.inf, math.nan, 1, 0]).repeat(200)
    grads = torch.tensor([-1, 1, 0, 0, 0, 0, 0.0]).repeat(200)
    grads.view(torch.int32)[5::7] = 0x7FFFFFFF  # a NaN that any carry would turn into -0
    param = parameter(values, backend.device, BF16)
    param.grad_dtype = torch.float32
    param.grad = grads.to(backend.device)
    optimizer = Rounding([param], lr=1e36)  # three quarters of the way to 2^128
    optimizer.step()
    values[5::7] = math.nan
    torch.testing.assert_close(param.cpu().float(), values, rtol=0, atol=0, equal_nan=True)
    for key in MOMENTS:
        assert torch.equal(optimizer.state[param][key].isnan().cpu(), grads.isnan())


def trained(device="cpu", layout="contiguous", **options):
    """Few bits in every number, so that each backend does the same arithmetic."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(1, 5), (201, 203), (0, 2), (3, 1000)]
    params = [parameter(torch.randn(s, generator=generator), device, BF16) for s in shapes]
    optimizer = Rounding(params, 2**-10, (0, 0), 0, amsgrad=True, seed=-7, **options)
    for size in (1, 0.5):
        for param in params:
            signs = torch.randint(2, param.shape, generator=generator) * 2 - 1
            param.grad = LAYOUTS[layout]((signs * size).to(device, BF16))
        optimizer.step()
    return optimizer


@pytest.fixture(scope="module")
def by_definition():
    with native.forced_backend("reference"):
        return trained()


@pytest.mark.parametrize(
    ("threads", "layout"), [(1, "contiguous"), (3, "contiguous"), (2, "unaligned"), (1, "gaps")]
)
def test_same_bits_on_any_backend_threads_or_torch_seed(by_definition, backend, threads, layout):
    threads_before = torch.get_num_threads()
    state_before = torch.manual_seed(threads).get_state()
    try:
        torch.set_num_threads(threads)
        with backend.runs("merged_adamw"):
            optimizer = trained(backend.device, layout)
    finally:
        torch.set_num_threads(threads_before)
    assert_same_bits(optimizer, by_definition)
    assert torch.equal(torch.get_rng_state(), state_before)


@pytest.mark.parametrize("offload", [False, True])
def test_same_bits_on_a_device_with_no_kernel(by_definition, offload):
    found, expected = (
        [param.cpu() for param in everything(optimizer)[0]]
        for optimizer in (trained(lazy_device(), offload=offload), by_definition)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_parameters_bits_do_not_depend_on_which_others_have_gradients(backend):
    results = []
    for grad in (None, 1):
        params = [parameter(torch.ones(99), backend.device, BF16, g) for g in (grad, 1)]
        Rounding(params).step()
        results.append(params[1])
    assert torch.equal(*results)


def test_a_resumed_run_takes_the_seed_and_goes_on_with_the_same_bits(backend):
    params = [parameter(torch.randn(300), backend.device, BF16, grad=0.3) for _ in range(2)]
    first = Rounding(params, seed=11)
    first.step()
    others = [parameter(param, backend.device) for param in params]
    second = Rounding(others)
    second.load_state_dict(through_a_file(first.state_dict()))
    for _ in range(2):
        give_grads(params, others)
        first.step()
        second.step()
    assert_same_bits(first, second)


def test_state_moves_to_and_from_master_weights(backend):
    param = parameter(torch.ones(50), backend.device, BF16, grad=1)
    optimizers = [MergedAdamW([param]), Rounding([param])]
    for step in range(1, 4):
        source, target = optimizers if step % 2 else optimizers[::-1]
        source.step()
        target.load_state_dict(source.state_dict())
        state = target.state[param]
        assert (state["step"].item(), "master_param" in state) == (step, False)
        assert state["exp_avg"].dtype == (BF16 if step % 2 else torch.float32)
        assert state["exp_avg"].tolist() == pytest.approx([1 - 0.9**step] * 50, rel=2**-6)


def test_a_group_can_change_its_mind(backend):
    param = parameter([1.0], backend.device, BF16, grad=1)
    optimizer = MergedAdamW([param], master_weights=False)
    for stochastic in (False, True, False):
        optimizer.param_groups[0]["stochastic_rounding"] = stochastic
        optimizer.step()
        assert (optimizer.state[param]["exp_avg"].dtype == BF16) == stochastic


def test_float16_is_refused_also_when_it_comes_late_and_before_any_group_moves():
    with pytest.raises(ValueError, match="needs bfloat16 parameters, got float16"):
        Rounding([parameter(0.0, dtype=torch.float16)])
    first, model = parameter(0.0, grad=1), torch.nn.Linear(1, 1)
    optimizer = Rounding([{"params": [first]}, {"params": model.parameters()}])
    give_grads(list(model.half().parameters()))
    with pytest.raises(ValueError, match="needs bfloat16 parameters, got float16"):
        optimizer.step()
    assert first.item() == 0


def test_a_seed_must_be_an_int():
    with pytest.raises(TypeError, match="seed must be an int, got NoneType"):
        Rounding([parameter(0.0)], seed=None)
