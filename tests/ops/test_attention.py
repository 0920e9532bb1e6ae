"""ops.attention against its formula in float64: shapes, masks, dropout and layouts."""

import pytest
import torch

from fusezoo import ops
from fusezoo.ops._core import native
from tests.backends import FLOAT_DTYPES, Backend
from tests.entries.attention import KERNELS
from tests.ops.attention_oracle import check, on_each_backend, on_each_kernel, operands, results

every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize("causal", [False, True])
@on_each_kernel
def test_lengths_and_widths(cpu, dtype, causal):
    # Around a group of rows, a vector, a panel, a block and a tile; and a head that is shared out.
    for queries, keys, width, value_width in [
        (1, 1, 1, 1),
        (1, 300, 64, 64),
        (1, 17, 7, 33),
        (5, 17, 16, 16),
        (64, 64, 32, 16),
        (97, 129, 80, 9),
        (200, 65, 16, 136),
        (130, 257, 24, 24),
        (520, 270, 8, 8),
    ]:
        inputs = operands(1, 2, queries, keys, width, value_width, dtype=dtype)
        check(cpu, *inputs, is_causal=causal)


def _masks(batch, heads, length):
    rows, columns = torch.arange(length)[:, None], torch.arange(length)
    lengths = torch.tensor([length, length // 3])[:, None, None, None]
    documents = columns // 37
    return {
        "padding": columns < lengths,
        "left padding": (columns >= length - lengths) & (columns <= rows),
        "window": (columns <= rows) & (columns > rows - 20),
        "packed": documents == documents[:, None],
        "random": torch.rand(batch, heads, length, length) < 0.5,
        "sparse": torch.rand(heads, length, length) < 0.005,
        "transposed": (torch.rand(length, length) < 0.8).T,
        "whole rows": torch.rand(batch, 1, length, 1) < 0.5,
        "one for all": torch.tensor(True),
    }


@pytest.mark.parametrize("kind", _masks(2, 1, 1))
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@on_each_kernel
def test_masks(cpu, kind, mask_dtype):
    mask = _masks(2, 2, 270)[kind]
    if mask_dtype is not torch.bool:
        mask = torch.zeros_like(mask, dtype=mask_dtype).masked_fill(~mask, -torch.inf)
    causal = mask_dtype is torch.bfloat16
    check(cpu, *operands(2, 2, 270, 270, 8, key_heads=1), mask, is_causal=causal, enable_gqa=True)


@every_dtype
@pytest.mark.parametrize("shape", [(2, 3, 100, 140), (1, 3, 100, 140), (100, 140), (2, 1, 1, 140)])
@on_each_kernel
def test_a_mask_that_learns(cpu, dtype, shape):
    mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.2, -torch.inf).to(dtype)
    inputs = operands(2, 3, 100, 140, 8, dtype=dtype)
    check(cpu, *inputs, mask.requires_grad_(), is_causal=len(shape) == 2, dropout_p=0.2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
@on_each_kernel
def test_dropout_has_the_masks_of_ops_dropout(cpu, dtype, p):
    window = _masks(2, 4, 197)["window"]
    for length, mask, causal in [(197, window, False), (160, None, True), (3, None, False)]:
        inputs = operands(2, 4, length, length, 8, dtype=dtype, key_heads=2)
        check(cpu, *inputs, mask, dropout_p=p, is_causal=causal, enable_gqa=True)


@on_each_backend
def test_each_call_drops_anew_and_follows_the_seed(cpu):
    zeros, identity = torch.zeros(1, 1, 256, 1), torch.eye(256)[None, None]
    torch.manual_seed(3)
    first, second = (ops.attention(zeros, zeros, identity, dropout_p=0.25) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / 256 / 0.75])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.0625, abs=0.01)
    torch.manual_seed(3)
    assert torch.equal(ops.attention(zeros, zeros, identity, dropout_p=0.25), first)


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "grouped"),
    [
        ((), (), (), (5, 7), False),
        ((3,), (3,), (3,), (3, 1, 7), False),
        ((3,), (), (), None, False),
        ((2, 3), (2, 1), (2, 1), None, False),
        ((1, 3), (2, 3), (2, 1), (2, 1, 5, 7), False),
        ((2, 1), (2, 3), (3,), None, False),
        ((2, 3, 4), (2, 1, 4), (3, 4), (3, 1, 5, 7), False),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2), (4, 5, 7), True),
        ((2, 6), (2, 3), (2, 2), None, True),
        ((6,), (2,), (2,), None, True),
    ],
    ids=str,
)
@on_each_backend
def test_leading_dimensions_broadcast(cpu, query, key, value, mask, grouped):
    shapes = (*query, 5, 4), (*key, 7, 4), (*value, 7, 3)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    check(cpu, *inputs, mask and torch.randn(mask, requires_grad=True), enable_gqa=grouped)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_output_and_gradients_lie_as_the_inputs_do(order):
    sizes = [(2, 3, 20, 8)[dim] for dim in order]
    packed = torch.randn(*sizes[:2], 3, *sizes[2:]).movedim(2, 0)
    inputs = [part.movedim((0, 1, 2, 3), order).requires_grad_() for part in packed]
    grad = torch.randn(2, 3, 20, 8)
    with torch.profiler.profile() as profile:
        found = results(ops.attention, inputs, grad, dropout_p=0.1)
    assert all(tensor.permute(order).is_contiguous() for tensor in found)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}
    arguments = (*(tensor.detach() for tensor in inputs), None, None, 0.0, True, None, True)
    torch.library.opcheck(
        torch.ops.fusezoo.attention_forward, arguments, test_utils="test_faketensor"
    )


@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
def test_compiled_with_many_keys_and_transposed_heads(backend_name):
    def attend(packed):
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        mixed = ops.attention(query, key[:, :1], value[:, :1], is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).view(*packed.shape[:2], -1)

    torch.compiler.reset()
    dynamic = backend_name == "aot_eager"
    compiled = torch.compile(attend, backend=backend_name, fullgraph=True, dynamic=dynamic)
    for length in (270, 20) if dynamic else (270,):
        inputs, grad = (
            [torch.randn(2, length, 3, 2, 8).requires_grad_()],
            torch.randn(2, length, 16),
        )
        with Backend(native.backend()).runs(*KERNELS):
            found = results(compiled, inputs, grad)
        assert all(map(torch.equal, found, results(attend, inputs, grad)))


@on_each_kernel
@every_dtype
@pytest.mark.parametrize("group", [1, 3, 8])
def test_one_token_over_a_cache_with_room_left(cpu, dtype, group):
    query, *caches = operands(2, 2 * group, 1, 300, 32, dtype=dtype, key_heads=2)
    key, value = (cache.detach()[:, :, :277].requires_grad_() for cache in caches)
    starts = torch.randint(277, (2, 2 * group, 1, 1))
    for mask in (None, torch.arange(277) >= starts):
        check(cpu, query, key, value, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("heads", "key_heads", "length"), [(1, 1, 1100), (1, 1, 200), (9, 3, 200), (5, 5, 99)]
)
@on_each_kernel
def test_same_bits_for_any_thread_count(cpu, heads, key_heads, length):
    inputs = operands(1, heads, length, length, 16, key_heads=key_heads)
    options = {"dropout_p": 0.1, "is_causal": True, "enable_gqa": True}
    grad, before, found = torch.randn_like(inputs[0]), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(results(ops.attention, inputs, grad, **options))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, each, found[0])) for each in found[1:])


@pytest.mark.parametrize(
    "sizes", [(0, 2, 3, 4, 5), (1, 0, 3, 4, 5), (1, 2, 0, 4, 5), (1, 2, 3, 0, 5)]
)
@on_each_backend
def test_empty_tensors(cpu, sizes):
    for mask in (None, torch.ones(sizes[:4], dtype=torch.bool)):
        inputs = operands(*sizes)
        found = results(ops.attention, [*inputs, mask], torch.ones_like(inputs[0]), dropout_p=0.1)
        assert [t.shape for t in found] == [t.shape for t in (inputs[0], *inputs)]
        assert not any(tensor.any() for tensor in found)


@on_each_backend
def test_queries_without_features_take_the_mean(cpu):
    query, key, value = operands(1, 2, 3, 4, 0, 5)
    expected = value.mean(2, keepdim=True).expand(1, 2, 3, 5)
    torch.testing.assert_close(ops.attention(query, key, value), expected)


@on_each_backend
def test_any_call_at_random(cpu):
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies

    @hypothesis.given(
        sizes=st.tuples(*(st.integers(1, most) for most in (2, 2, 3, 150, 300, 70, 70))),
        dtype=st.sampled_from(FLOAT_DTYPES),
        causal=st.booleans(),
        p=st.sampled_from([0.0, 0.3]),
        holes=st.sampled_from([None, 0.0, 0.3]),
        scale=st.sampled_from([None, -0.1]),
        seed=st.integers(0, 2**31),
    )
    def holds(sizes, dtype, causal, p, holes, scale, seed):
        torch.manual_seed(seed)
        batch, key_heads, group, queries, keys, *widths = sizes
        inputs = operands(
            batch, key_heads * group, queries, keys, *widths, dtype=dtype, key_heads=key_heads
        )
        mask = None
        if holes is not None:
            begin, end = torch.randint(keys + 1, (2, batch, 1, queries, 1)).sort(0).values
            columns = torch.arange(keys)
            mask = (columns >= begin) & (columns < end) & (torch.rand(queries, keys) >= holes)
        check(cpu, *inputs, mask, dropout_p=p, is_causal=causal, scale=scale, enable_gqa=True)

    holds()
