import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusezoo.ops._core import native
from fusezoo.ops._multi_tensor.batch import Batch, Step
from fusezoo.ops._multi_tensor.update import update_
from fusezoo.ops.merged_momentum import MOMENTUM, merged_momentum_
from tests.backends import FLOAT_DTYPES
from tests.optim.oracle import LAYOUTS, assert_rounded, exact_step, lazy_device

F16, BF16, F32, F64 = FLOAT_DTYPES
# Around a vector, a GPU block's chunk and a CPU block, with empty tensors first, between and last.
SHAPES = [(0,), (), (1,), (7,), (31,), (0, 3), (33,), (3, 5, 7), (2048,), (2049,), (4100,), (0,)]
KERNEL_DTYPES = [(F32, F32, F32), (F64, F64, F64)] + [
    (half, grad, velocity)
    for half in (F16, BF16)
    for grad in (half, F32)
    for velocity in (half, F32)
]


def randoms(shapes, dtype, device="cpu"):
    return [torch.empty(shape, dtype=F64).uniform_(-1, 1).to(device, dtype) for shape in shapes]


def step_and_check(params, grads, velocities, masters=None, lrs=0.25, decays=0.0, **options):
    weights = [p if m is None else m for p, m in zip(params, masters or params, strict=True)]
    each = [rates if isinstance(rates, list) else [rates] * len(params) for rates in (lrs, decays)]
    exact = [
        exact_step(*tensors, lr, decay=decay, rescale=0.5, **options)
        for *tensors, lr, decay in zip(weights, grads, velocities, *each, strict=True)
    ]
    grads_before = [grad.clone() for grad in grads]
    options |= {"weight_decay": decays, "rescale_grad": 0.5, "master_params": masters}
    merged_momentum_(params, grads, velocities, lrs, **options)
    for index, (weight, velocity) in enumerate(exact):
        assert_rounded(weights[index], weight)
        assert_rounded(velocities[index], velocity)
        assert torch.equal(params[index].cpu(), weights[index].cpu().to(params[index].dtype))
        assert torch.equal(grads[index], grads_before[index])


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("dtypes", KERNEL_DTYPES, ids=str)
def test_every_dtype_and_size(backend, dtypes, nesterov):
    tensors = [randoms(SHAPES, dtype, backend.device) for dtype in dtypes]
    with backend.runs("merged_momentum"):
        step_and_check(*tensors, decays=0.125, nesterov=nesterov)
        if dtypes[0].itemsize == 2:
            step_and_check(*tensors, masters=randoms(SHAPES, F32, backend.device), decays=0.125)


@pytest.mark.parametrize("shifted", range(4))
def test_one_large_tensor_off_alignment(backend, shifted):
    tensors = [randoms([(2, 2048)], dtype, backend.device) for dtype in (F16, F16, F32, F32)]
    tensors[shifted] = [LAYOUTS["unaligned"](*tensors[shifted])]
    with backend.runs("merged_momentum"):
        step_and_check(*tensors)


def test_one_call_takes_many_tensors_of_mixed_dtypes(kernel_backend):
    # More of each dtype than fit the table of one GPU launch.
    dtypes, device = [F32, BF16] * 70 + [F64, F16], kernel_backend.device
    params, grads = ([randoms([9], dtype, device)[0] for dtype in dtypes] for _ in range(2))
    velocities = [torch.zeros_like(p, dtype=torch.promote_types(p.dtype, F32)) for p in params]
    masters = [p.float() if p.itemsize == 2 else None for p in params]
    rates = [index / 256 for index in range(len(params))]
    before = native.kernel_calls()
    step_and_check(params, grads, velocities, masters, lrs=rates, decays=rates[::-1])
    assert native.kernel_calls() - before == {("merged_momentum", kernel_backend.name): 1}


@given(
    tensors=st.lists(
        st.tuples(
            st.tuples(st.integers(0, 5), st.integers(1, 40)),
            st.sampled_from(FLOAT_DTYPES),
            st.booleans(),
            st.lists(st.sampled_from(list(LAYOUTS)), min_size=4, max_size=4),
        ),
        min_size=1,
        max_size=4,
    ),
    momentum=st.floats(0, 1),
    nesterov=st.booleans(),
)
def test_any_mix_of_layouts(backend, tensors, momentum, nesterov):
    slots = []
    for shape, dtype, has_master, layouts in tensors:
        wide = torch.promote_types(dtype, F32)
        slot = [
            LAYOUTS[layout](randoms([shape], kind, backend.device)[0])
            for layout, kind in zip(layouts, (dtype, dtype, wide, wide), strict=True)
        ]
        slots.append(slot if has_master and dtype != wide else [*slot[:3], None])
    with backend.runs("merged_momentum"):
        step_and_check(*zip(*slots, strict=True), decays=0.1, momentum=momentum, nesterov=nesterov)


@pytest.mark.parametrize(
    ("dtypes", "has_kernel"),
    [((F32, BF16, F32), True), ((F32, F32, BF16), False), ((F16, F64, F64), False)],
    ids=str,
)
def test_unusual_dtypes(backend, dtypes, has_kernel):
    with backend.runs(*["merged_momentum"][:has_kernel]):
        step_and_check(*(randoms([5, 40], dtype, backend.device) for dtype in dtypes))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_16_bit_parameters_move(backend, dtype):
    param = torch.ones(16, dtype=dtype, device=backend.device)
    merged_momentum_([param], [torch.ones_like(param)], [torch.zeros_like(param)], 0.5)
    assert param.tolist() == [0.5] * 16


def test_transposed_and_expanded_gradients_apply_as_given(backend):
    transposed = torch.arange(6.0, device=backend.device).view(3, 2).T
    expanded = torch.ones((), device=backend.device).expand(2, 3)
    params, velocities = torch.zeros(2, 2, 2, 3, device=backend.device)
    with backend.runs("merged_momentum"):
        merged_momentum_(list(params), [transposed, expanded], list(velocities), 1)
    assert (-params).tolist() == [[[0, 2, 4], [1, 3, 5]], [[1, 1, 1], [1, 1, 1]]]


def test_strided_tensors_are_written_into_their_own_storage(backend):
    param = torch.zeros(6, dtype=BF16, device=backend.device)
    velocity, master = torch.zeros(2, 6, device=backend.device)
    with backend.runs("merged_momentum"):
        grads = [torch.ones_like(param[:3])]
        merged_momentum_([param[::2]], grads, [velocity[1::2]], 1, master_params=[master[::2]])
    assert param.tolist() == master.tolist() == [-1, 0, -1, 0, -1, 0]
    assert velocity.tolist() == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_a_last_vector_of_any_length_leaves_its_neighbours_alone(backend, dtype):
    numbers = torch.arange(1, 19, dtype=dtype, device=backend.device).repeat(17, 1)
    weights, velocities = numbers * 4, numbers.clone()
    heads = ([row[:n] for n, row in enumerate(t, 1)] for t in (weights, numbers, velocities))
    with backend.runs("merged_momentum"):
        merged_momentum_(*heads, lr=1, momentum=1)
    assert torch.equal(weights, numbers * 4 - numbers.tril() * 2)
    assert torch.equal(velocities, numbers + numbers.tril())


def test_overlapping_parameters_are_updated_one_after_another(backend):
    base = torch.zeros(3, device=backend.device)
    grads, velocities = torch.ones(2, 2, 2, device=backend.device)
    with backend.runs("merged_momentum"):
        merged_momentum_([base[:2], base[1:]], list(grads), list(velocities), 1, momentum=0)
    assert base.tolist() == [-1, -2, -1]


@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
def test_versions_count_what_was_written(backend, layout):
    tensors = [
        LAYOUTS[layout](randoms([(2, 3)], dtype, backend.device)[0])
        for dtype in (BF16, BF16, F32, F32)
    ]
    before = [tensor._version for tensor in tensors]
    param, grad, velocity, master = ([tensor] for tensor in tensors)
    merged_momentum_(param, grad, velocity, 0.1, master_params=master)
    changed = [tensor._version > old for tensor, old in zip(tensors, before, strict=True)]
    assert changed == [True, False, True, True]


def test_nan_and_infinity_stay_in_their_element(backend):
    param = torch.tensor([1, math.inf, 1, 1], device=backend.device)
    grad = torch.tensor([math.nan, 1, math.inf, 1], device=backend.device)
    merged_momentum_([param], [grad], [torch.zeros_like(param)], 1)
    assert str(param.tolist()) == "[nan, inf, -inf, 0.0]"


@pytest.mark.parametrize(
    ("make_lr", "expected"),
    [
        (lambda device: torch.tensor(0.5, device=device), [0.5, 0.5]),
        (lambda device: torch.tensor([0.5, 2], device=device), [0.5, 2]),
        (lambda device: [torch.tensor([0.5], device=device), 2], [0.5, 2]),
        (lambda device: torch.tensor([0.5, 2]).numpy(), [0.5, 2]),
    ],
)
def test_forms_of_lr(backend, make_lr, expected):
    params, velocities = torch.zeros(2, 2, device=backend.device)
    merged_momentum_(
        list(params), list(params - 1), list(velocities), make_lr(backend.device), momentum=0
    )
    assert params.tolist() == expected


@pytest.mark.parametrize("found_inf", [0.0, 2.0])
@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
def test_scalars_are_read_on_the_device(backend, layout, found_inf):
    def scalar(value):
        return torch.tensor(value, device=backend.device)

    params, grads, velocities = (
        [LAYOUTS[layout](t) for t in randoms([(3, 9), (0, 1), (2, 5)], F32, backend.device)]
        for _ in range(3)
    )
    lrs = [0.5, 1.0, 0.25]
    exact = [
        (param.cpu().double(), velocity.cpu().double())
        if found_inf
        else exact_step(param, grad, velocity, lr, rescale=3 / 8 * 2 / (5 + 1e-6))
        for param, grad, velocity, lr in zip(params, grads, velocities, lrs, strict=True)
    ]
    scalars = {"grad_norm": scalar(5.0), "grad_scale": scalar(8.0), "found_inf": scalar(found_inf)}
    step = Step(MOMENTUM, (0.9, 0.0, False), rescale_grad=3.0, max_grad_norm=2.0, **scalars)
    with backend.runs("merged_momentum"):
        update_(Batch(params, grads, velocities, {}, scalar(lrs), [0.0]), step)
    for param, velocity, (weight, moving) in zip(params, velocities, exact, strict=True):
        assert_rounded(param, weight)
        assert_rounded(velocity, moving)


def test_reproduces_paddle(backend, data_file):
    def tensors(lists):
        return [torch.tensor(values, dtype=F64, device=backend.device) for values in lists]

    for case in json.loads(data_file("paddle_momentum.json").read_text()):
        params = tensors(case["params"])
        velocities = [torch.zeros_like(param) for param in params]
        names = ("lr", "momentum", "nesterov", "weight_decay", "rescale_grad")
        with backend.runs("merged_momentum"):
            for grads in case["grads"]:
                merged_momentum_(params, tensors(grads), velocities, **{n: case[n] for n in names})
        final = tensors(case["final_params"] + case["final_velocities"])
        torch.testing.assert_close(params + velocities, final, rtol=0, atol=1e-6)


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_device_with_no_kernel_is_updated_in_place(offloaded):
    device = lazy_device()
    state_device = "cpu" if offloaded else device
    # A plain tensor comes first, so that the list as a whole is offered to the CPU kernel.
    base = torch.zeros(2, 3, dtype=BF16).to(device)
    velocity, master = (torch.zeros(2, 3).to(state_device) for _ in range(2))
    params, velocities = [torch.zeros(3), base[1]], [torch.zeros(3), velocity[1]]
    grads = [torch.ones(3), torch.ones(3, dtype=BF16).to(device)]
    before = native.kernel_calls()
    merged_momentum_(params, grads, velocities, 0.5, master_params=[None, master[1]])
    assert (native.kernel_calls() - before).total() == 1 + offloaded
    assert params[0].tolist() == [-0.5] * 3
    assert base.cpu().tolist() == master.cpu().tolist() == [[0] * 3, [-0.5] * 3]
    assert velocity.cpu().tolist() == [[0] * 3, [1] * 3]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiles_whole_and_takes_a_new_lr_without_compiling_again(compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def step(params, grads, velocities, masters, lr):
        merged_momentum_(params, grads, velocities, lr, momentum=0.5, master_params=masters)

    params = [torch.zeros(3, requires_grad=True), torch.zeros(2, dtype=BF16)]
    grads = [torch.ones_like(param) for param in params]
    velocities, masters = [torch.zeros(3), torch.zeros(2)], [None, torch.zeros(2)]
    before = native.kernel_calls()
    step(params, grads, velocities, masters, torch.tensor(1.0))
    with torch.compiler.set_stance("fail_on_recompile"):
        step(params, grads, velocities, masters, torch.tensor(2.0))
    assert native.kernel_calls() - before == {("merged_momentum", native.backend()): 2}
    assert torch.cat([*params, masters[1]]).tolist() == [-4] * 7
    assert torch.cat(velocities).tolist() == [1.5] * 5


def test_opcheck():
    tensors = [randoms([3, (2, 5)], dtype) for dtype in (BF16, BF16, F32, F32)]
    arguments = (*tensors, [0, 1], [0.1], None, [0.0, 0.1], 0.9, True, 1.0)
    torch.library.opcheck(torch.ops.fusezoo.merged_momentum_.default, arguments)


def test_vmap_takes_the_reference():
    params, velocities = torch.zeros(2, 2, 3)
    grads = torch.arange(6.0).view(2, 3)
    before = native.kernel_calls()
    torch.vmap(lambda p, g, v: merged_momentum_([p], [g], [v], 1) or p)(params, grads, velocities)
    assert native.kernel_calls() == before
    assert torch.equal(params, -grads)


def test_no_tensors_is_no_work(backend):
    with backend.runs():
        merged_momentum_([], [], [], 0.1)


OK = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("name", "last", "error", "message"),
    [
        ("grads", OK.T, ValueError, r"grads\[1\] .* shape \(2, 3\), got \(3, 2\)"),
        ("grads", None, TypeError, r"grads\[1\] must be a tensor, got NoneType"),
        ("grads", OK.to("meta"), ValueError, r"grads\[1\] .* device .* got meta"),
        ("grads", OK.cfloat(), TypeError, r"grads\[1\] is torch.complex64"),
        ("params", OK.long(), TypeError, r"params\[1\] .* got torch.int64"),
        ("params", OK.to_sparse(), TypeError, r"params\[1\] must be a dense tensor"),
        ("params", OK[0].expand(2, 3), ValueError, r"params\[1\] is expanded"),
        ("params", "first", ValueError, r"params\[1\] and params\[0\] are the same tensor"),
        ("velocities", "first", ValueError, r"velocities\[1\] and velocities\[0\]"),
        ("velocities", OK.flatten(), ValueError, r"velocities\[1\] .* got \(6,\)"),
        ("master_params", OK[0], ValueError, r"master_params\[1\] .* got \(3,\)"),
        ("lr", math.nan, ValueError, "lr must be a finite number"),
        ("lr", -1, ValueError, "lr must not be negative, got -1"),
        ("weight_decay", "0.1", TypeError, "weight_decay must be a number, got str"),
    ],
)
def test_a_bad_last_entry_is_named_and_nothing_is_written(backend, name, last, error, message):
    lists = {
        key: [torch.ones(2, 3, device=backend.device) for _ in range(2)]
        for key in ("params", "grads", "velocities")
    } | {"master_params": [None, None], "lr": [1, 1], "weight_decay": [0, 0]}
    lists[name][1] = lists[name][0] if isinstance(last, str) and last == "first" else last
    with backend.runs(), pytest.raises(error, match=message):
        merged_momentum_(**lists)
    assert (lists["params"][0] == 1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grads": []}, ValueError, "grads must have as many entries as params, 1, got 0"),
        ({"master_params": []}, ValueError, "master_params must have as many entries"),
        ({"params": OK}, TypeError, "params must be a list of tensors, got Tensor"),
        ({"lr": [1, 2]}, ValueError, "lr must hold 1 value or 1, one a tensor, got 2"),
        ({"lr": torch.tensor(math.inf)}, ValueError, "lr must be a finite number"),
        ({"momentum": -0.1}, ValueError, "momentum must not be negative"),
        ({"rescale_grad": math.nan}, ValueError, "rescale_grad must be a finite number"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"params": [OK.clone()], "grads": [OK], "velocities": [OK.clone()], "lr": 0.1}
    with pytest.raises(error, match=message):
        merged_momentum_(**good | change)
