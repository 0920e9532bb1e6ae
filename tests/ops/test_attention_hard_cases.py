"""ops.attention where the formula or torch's kernel goes wrong, and what it refuses."""

from unittest import mock

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from fusezoo import ops
from fusezoo.ops._core import native
from fusezoo.ops.attention import paths
from tests.backends import FLOAT_DTYPES, Backend
from tests.entries.attention import KERNELS
from tests.harness import assert_rounded
from tests.ops.attention_oracle import (
    check,
    formula,
    on_each_backend,
    on_each_kernel,
    operands,
    results,
    widened,
)

every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
# Backward finds a row's sums in one way for few keys, and in another for many.
few_and_many_keys = pytest.mark.parametrize("keys", [4, 512])


@on_each_backend
@every_dtype
@few_and_many_keys
def test_equal_keys_that_are_all_masked_with_the_least_number(cpu, dtype, keys):
    query, key, value = (torch.ones(1, 1, n, 8, dtype=dtype) for n in (2, keys, keys))
    mask = torch.full((1, keys), torch.finfo(dtype).min, dtype=dtype)
    with cpu.runs(*KERNELS):
        inputs = [query, key, value.requires_grad_(), mask]
        output, grad_value = results(ops.attention, inputs, torch.full_like(query, 0.5))
    assert output.unique().tolist() == [1]
    assert grad_value.unique().tolist() == [1 / keys]


@on_each_backend
@every_dtype
def test_causal_with_a_scale_of_zero_is_the_running_mean(cpu, dtype):
    query, key, value = operands(1, 2, 140, 140, 8, dtype=dtype)
    means = value.detach().double().cumsum(2) / torch.arange(1, 141)[:, None]
    assert_rounded(ops.attention(query, key, value, is_causal=True, scale=0.0), means)
    check(cpu, query, key, value, is_causal=True, scale=0.0)


@on_each_backend
@few_and_many_keys
@pytest.mark.parametrize("additive", [False, True])
def test_a_row_that_sees_no_key_gives_zeros(cpu, keys, additive):
    mask = torch.ones(110, keys, dtype=torch.bool)
    mask[:100] = mask[105] = False
    inputs = [*operands(1, 1, 110, keys, 8), mask.log() if additive else mask]
    check(cpu, *inputs)
    output, grad_query, *_ = results(ops.attention, inputs, torch.ones(1, 1, 110, 8))
    assert not output[:, :, ~mask[:, 0]].any()
    assert not grad_query[:, :, ~mask[:, 0]].any()


@on_each_backend
@few_and_many_keys
def test_large_scores_choose_one_key(cpu, keys):
    query, key, value = operands(1, 1, 3, keys, 8)
    chosen = (query @ key.mT).argmax(-1).flatten()
    output, *grads = results(ops.attention, [query, key, value], torch.ones(1, 1, 3, 8), scale=1e8)
    assert torch.equal(output[0, 0], value[0, 0, chosen])
    assert torch.equal(grads[2][0, 0, :, 0], chosen.bincount(minlength=keys).float())


@on_each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [4, 520])
@pytest.mark.parametrize("fault", ["scores", "negative scores", "values", "mask"])
def test_what_overflows_float32_on_the_way_is_rescued(cpu, dtype, keys, fault):
    query, key, value = (t.detach() for t in operands(1, 2, keys, keys, 4, dtype=dtype))
    mask, grad = None, torch.randn_like(query)
    if fault == "values":
        value[:, 0] = 3e38
        query[:, 0], key[:, 0], grad[:, 0] = 0, 0, grad[:, 0] / 16
    elif fault == "mask":
        mask = torch.full((keys,), -1e300, dtype=torch.float64)
    else:
        query[:, 0], key[:, 0] = 2.0**65, 2.0**65 * (1 if fault == "scores" else -1)
        value[:, 0] /= 2.0**70
    inputs = [*(tensor.requires_grad_() for tensor in (query, key, value)), mask]
    with cpu.runs(*KERNELS):
        found = results(ops.attention, inputs, grad)
    expected = results(formula, list(map(widened, inputs)), grad.double())
    for tensor, truth in zip(found, expected, strict=True):
        for head in (0, 1):
            size = max(truth[:, head].abs().max().item(), 1)
            assert_rounded(tensor[:, head], truth[:, head].detach(), scale=size)


@on_each_backend
@few_and_many_keys
def test_a_nan_query_spoils_only_its_own_row(cpu, keys):
    inputs, grad = operands(1, 1, 9, keys, 8), torch.randn(1, 1, 9, 8)
    clean = results(ops.attention, inputs, grad)
    inputs[0].detach()[0, 0, 4, 2] = torch.nan
    others = torch.arange(9) != 4
    for found, truth in zip(results(ops.attention, inputs, grad)[:2], clean, strict=False):
        assert found[0, 0, 4].isnan().all()
        assert torch.equal(found[0, 0, others], truth[0, 0, others])


@on_each_kernel
def test_backward_leaves_denormals_as_they_were(cpu):
    results(ops.attention, operands(1, 1, 3, 3, 4), torch.ones(1, 1, 3, 4))
    assert torch.tensor(2e-38) / 4 > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_memory_with_dropout_and_padding_is_linear(dtype):
    def allocated(length):
        inputs = [*operands(1, 8, length, length, 8, dtype=dtype), torch.arange(length) > 3]
        with torch.profiler.profile(profile_memory=True) as profile:
            results(ops.attention, inputs, inputs[0].detach(), dropout_p=0.1, is_causal=True)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    short, long = allocated(512), allocated(2048)
    assert 2 * short < long < 4.1 * short


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_second_derivatives_with_many_keys_groups_and_a_mask_that_learns(p):
    inputs = operands(1, 2, 2, 260, 2, dtype=torch.float64, key_heads=1)
    inputs.append(torch.randn(260, dtype=torch.float64, requires_grad=True))

    def second(function):
        torch.manual_seed(0)
        output = function(*inputs, dropout_p=p, enable_gqa=True)
        first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    torch.testing.assert_close(second(ops.attention), second(formula), rtol=1e-10, atol=1e-12)


@on_each_backend
def test_autocast_casts_the_operands_as_torch_does(cpu):
    query, key, value = operands(1, 2, 5, 7, 8)
    with torch.autocast("cpu", torch.bfloat16):
        found = ops.attention(query, key.half(), value)
        assert ops.attention(query.double(), key.double(), value.double()).dtype == torch.float64
    narrow = query.bfloat16(), key.half().bfloat16(), value.bfloat16()
    torch.testing.assert_close(found, ops.attention(*narrow), rtol=0, atol=0)


def test_torchs_lazy_masks_and_nested_tensors_go_to_torch():
    query, key, value = (t.detach() for t in operands(1, 2, 3, 5, 8))
    found = ops.attention(query, key, value, causal_lower_right(3, 5))
    torch.testing.assert_close(
        found, ops.attention(query, key, value, torch.ones(3, 5).tril(2) > 0)
    )
    parts = [torch.randn(length, 2, 8) for length in (2, 4)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    for found, part in zip(ops.attention(nested, nested, nested).unbind(), parts, strict=True):
        torch.testing.assert_close(found, ops.attention(*[part.transpose(0, 1)] * 3))


@pytest.mark.parametrize("mask", [None, torch.arange(7) > 0, torch.arange(7.0).double()], ids=str)
@pytest.mark.parametrize("scale", [None, 0.0, -0.5])
def test_a_device_without_the_kernel_runs_torchs(monkeypatch, mask, scale):
    monkeypatch.delitem(native.active, "cpu")
    inputs, grad = [*operands(1, 4, 5, 7, 8, key_heads=2), mask], torch.randn(1, 4, 5, 8)
    options = {"is_causal": True, "scale": scale, "enable_gqa": True}
    with torch.profiler.profile() as profile:
        found = results(ops.attention, inputs, grad, **options)
    assert any("flash_attention" in event.name for event in profile.events())
    expected = results(formula, list(map(widened, inputs)), grad.double(), **options)
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("p", [0.0, 0.1])
def test_a_gpu_runs_torchs(p):
    inputs = [t.cuda() for t in operands(2, 4, 128, 128, 64, dtype=torch.float16)]
    outputs = []
    for function in (ops.attention, scaled_dot_product_attention):
        torch.manual_seed(0)
        with Backend("cuda").runs():
            outputs.append(function(*inputs, dropout_p=p, is_causal=True))
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("feature", "dtype", "length", "options", "is_ours"),
    [
        ("amx_bf16", torch.bfloat16, 128, {}, False),
        ("amx_bf16", torch.bfloat16, 256, {"is_causal": True}, False),
        ("amx_bf16", torch.bfloat16, 64, {}, True),
        ("amx_bf16", torch.bfloat16, 128, {"dropout_p": 0.1}, True),
        ("amx_bf16", torch.bfloat16, 128, {"attn_mask": torch.zeros(1)}, True),
        ("amx_bf16", torch.float16, 128, {}, True),
        ("amx_bf16", torch.float32, 128, {}, True),
        ("amx_fp16", torch.float16, 128, {}, False),
        ("avx512_bf16", torch.bfloat16, 512, {}, False),
        ("avx512_bf16", torch.bfloat16, 512, {"is_causal": True}, True),
        ("avx2", torch.bfloat16, 512, {}, True),
    ],
    ids=str,
)
def test_matrix_instructions_leave_long_rows_to_torch(feature, dtype, length, options, is_ours):
    lengths = paths.lengths_left_to_torch({feature: True}, ("reference", "baseline", "avx2"))
    inputs = operands(1, 1, length, length, 8, dtype=dtype)
    with (
        mock.patch.dict(paths.LEFT_TO_TORCH, lengths, clear=True),
        Backend(native.backend()).runs(*KERNELS * is_ours),
    ):
        results(ops.attention, inputs, inputs[0].detach(), **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a Tensor, got list"),
        ({"value": torch.ones(2, 4, 7, 8).long()}, TypeError, "value must be float16.*int64"),
        (
            {"key": torch.ones(2, 4, 7, 8).half()},
            TypeError,
            "key must .*float32, got torch.float16",
        ),
        ({"key": torch.ones(8)}, ValueError, r"key must have shape .*, got \(8,\)"),
        ({"key": torch.ones(2, 4, 7, 6)}, ValueError, "key must have the query's width 8, got 6"),
        (
            {"value": torch.ones(2, 4, 6, 8)},
            ValueError,
            "value must have the key's length 7, got 6",
        ),
        ({"key": torch.ones(2, 2, 7, 8)}, ValueError, "must broadcast.*enable_gqa=True"),
        ({"key": torch.ones(2, 3, 7, 8), "enable_gqa": True}, ValueError, "divide the query's 4"),
        ({"key": torch.ones(2, 4, 7, 8, device="meta")}, ValueError, "key must be on .*got meta"),
        ({"attn_mask": torch.ones(2, 7)}, ValueError, r"to \(2, 4, 5, 7\), got \(2, 7\)"),
        ({"attn_mask": torch.ones(5, 7).long()}, TypeError, "attn_mask must be .*got torch.int64"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be .* between 0 and 1, got 1.5"),
        ({"scale": float("nan")}, ValueError, "scale must be a finite number"),
        ({"is_causal": "yes"}, TypeError, "is_causal .* must be True or False, got 'yes'"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    arguments = dict(zip(("query", "key", "value"), operands(2, 4, 5, 7, 8), strict=True))
    with pytest.raises(error, match=f"^attention: .*{message}"):
        ops.attention(**arguments | change)
