"""The choice of matrix library, and the products on each."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fusezoo.ops import _matmul
from fusezoo.ops._core import private
from fusezoo.ops._matmul import choice, products
from tests.processors import FEATURES, processor, without_onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs x86")

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
LAYOUTS = st.sampled_from(["dense", "transposed", "sliced", "expanded"])
DTYPES = st.sampled_from([HALF, BFLOAT, FLOAT])
SIZES = st.tuples(*[st.integers(1, 70)] * 3)


def laid_out(shape, layout, dtype=FLOAT):
    if layout == "transposed":
        return torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
    if layout == "sliced":
        return torch.randn(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)[..., 1::2]
    if layout == "expanded":
        return torch.randn(shape[-1], dtype=dtype).expand(shape)
    return torch.randn(shape, dtype=dtype)


def assert_rounded_once(actual, exact, dtype):
    assert actual.dtype == dtype
    rounding = max(torch.finfo(dtype).eps / 2, 1e-5)
    torch.testing.assert_close(actual.double(), exact.double(), rtol=rounding, atol=1e-4)


def small_pieces():
    return mock.patch.multiple(products, _PIECE=1024, _THIN_PIECE=1024)


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("haswell", ["MKL", "MKL, widened to float32", "MKL, widened to float32"]),
        ("ice lake", ["MKL", "MKL, widened to float32", "MKL, widened to float32"]),
        ("sapphire rapids", ["MKL", "oneDNN", "oneDNN"]),
        ("zen 3", ["MKL (oneDNN below 128 rows)", *["MKL, widened to float32"] * 2]),
        ("zen 5", ["oneDNN", "oneDNN", "oneDNN, widened to float32"]),
    ],
)
def test_the_library_follows_from_the_features_and_is_named(name, names):
    for dtype, expected in zip((FLOAT, BFLOAT, HALF), names, strict=True):
        input, weight = torch.ones(512, 512, dtype=dtype), torch.ones(512, 512, dtype=dtype)
        with processor(name) as calls:
            assert _matmul.describe(dtype) == expected
            assert _matmul.suits(input, weight, None) == (
                "widened" in expected or (dtype, expected) == (FLOAT, "oneDNN")
            )
            if _matmul.suits(input, weight, None):
                assert _matmul.fastest_linear(input, weight).eq(512).all()
                assert calls["widened"] == ("widened" in expected)
                assert calls["onednn"] == expected.startswith("oneDNN")


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT, HALF])
@pytest.mark.parametrize(("rows", "features"), [(1, 8192), (8, 2048), (16, 32)])
def test_decoding_and_tiny_layers_stay_with_torch(name, dtype, rows, features):
    weight = torch.empty(features, features, dtype=dtype, requires_grad=True)
    with processor(name), torch.no_grad():
        assert not _matmul.suits(torch.empty(rows, features, dtype=dtype), weight, None)


@pytest.mark.parametrize(("rows", "products"), [(31, 0), (32, 2), (127, 2), (128, 0)])
def test_without_avx512_onednn_takes_only_a_few_rows_and_no_weight_gradient(rows, products):
    input, weight = (torch.ones(size, 2048, requires_grad=True) for size in (rows, 2048))
    with processor("zen 3") as calls:
        _matmul.fastest_linear(input, weight).sum().backward()
    assert calls["onednn"] == products
    assert input.grad.eq(2048).all()
    assert weight.grad.eq(rows).all()


@given(SIZES, LAYOUTS, LAYOUTS, st.integers(1, 80))
def test_onednn_sums_no_more_terms_than_its_limit(sizes, left_layout, right_layout, limit):
    left, right = laid_out(sizes[:2], left_layout), laid_out(sizes[1:], right_layout)
    bias = torch.randn(sizes[2])
    with (
        processor(),
        mock.patch.object(choice, "ONEDNN_DEPTH", limit),
        mock.patch.object(private, "onednn_linear", wraps=private.onednn_linear) as onednn,
    ):
        found = _matmul.product(left, right, bias)
    depths = [call.args[0].shape[1] for call in onednn.call_args_list]
    assert max(depths) <= limit
    assert sum(depths) == sizes[1]
    assert_rounded_once(found, left.double() @ right.double() + bias, FLOAT)


def test_the_error_of_a_deep_product_does_not_grow_with_its_depth():
    left, right = torch.randn(192, 2**15), torch.randn(2**15, 256)
    with processor("zen 5") as calls:
        found = _matmul.product(left, right)
    exact = left.double() @ right.double()
    assert calls["onednn"] == 1
    assert (found - exact).norm() < 1e-6 * exact.norm()


def test_arm_widens_what_it_has_no_instructions_for_and_an_unknown_processor_nothing():
    with processor("graviton 2"):
        assert (choice.widens(BFLOAT), choice.widens(HALF)) == (True, False)
    with processor("unknown"):
        assert (choice.widens(BFLOAT), choice.widens(HALF)) == (False, False)


def test_onednn_can_be_switched_off_and_the_16_bit_instructions_go_with_it():
    with processor("zen 5") as calls, without_onednn():
        for dtype in (FLOAT, BFLOAT):
            _matmul.fastest_linear(*torch.ones(2, 512, 512, dtype=dtype))
        assert _matmul.describe(BFLOAT) == "MKL, widened to float32"
    assert calls == {"widened": 1}


def test_a_torch_without_the_private_op_keeps_its_own_products(monkeypatch):
    assert choice.processor(FEATURES["zen 5"]).onednn_from
    monkeypatch.setattr(choice.private, "onednn_linear", None)
    assert not choice.processor(FEATURES["zen 5"]).onednn_from


@given(
    sizes=SIZES,
    layouts=st.tuples(*[LAYOUTS] * 4),
    wanted=st.tuples(*[st.booleans()] * 3).filter(any),
    create_graph=st.booleans(),
    library=st.sampled_from([nullcontext, without_onednn]),
)
@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT, HALF])
def test_any_layout_and_any_set_of_gradients(dtype, sizes, layouts, wanted, create_graph, library):
    rows, inputs, outputs = sizes
    shapes = [(2, rows, inputs), (outputs, inputs), (outputs,), (2, rows, outputs)]
    *operands, upstream = map(laid_out, shapes, layouts, [dtype] * 4)
    wide = [t.double().requires_grad_() for t in operands]
    leaves = [t.requires_grad_() for t, want in zip(operands, wanted, strict=True) if want]
    with processor() as calls, small_pieces(), library():
        actual = _matmul.fastest_linear(*operands).neg_()
        gradients = torch.autograd.grad(actual, leaves, upstream, create_graph=create_graph)
    if dtype != FLOAT or library is nullcontext:
        assert calls["onednn" if dtype == FLOAT else "widened"] == 1 + sum(wanted[:2])
    exact = -functional.linear(*wide)
    wide = [t for t, want in zip(wide, wanted, strict=True) if want]
    exact_gradients = torch.autograd.grad(exact, wide, upstream.double())
    for found, truth in zip((actual, *gradients), (exact, *exact_gradients), strict=True):
        assert_rounded_once(found, truth, dtype)


def test_a_sum_may_pass_the_range_of_float16_on_its_way():
    input = torch.tensor([[250.0] * 64 + [-250.0] * 64 + [3.0]], dtype=HALF).expand(64, -1)
    with processor(), small_pieces():
        assert _matmul.fastest_linear(input, torch.full((64, 129), 250, dtype=HALF)).eq(750).all()


@pytest.mark.parametrize("shape", [(64, 2048, 4096), (4096, 64, 2048), (1500, 1500, 1500)])
def test_widened_pieces_are_small_whatever_the_shape(shape):
    with mock.patch.object(torch, "get_num_threads", return_value=2):
        a, b, c = products._piece(*shape)
    assert 2**16 < max(a * b, b * c, a * c) <= 2**20


@pytest.mark.parametrize("dtype", [BFLOAT, HALF])
def test_under_autocast_operands_are_rounded_and_gradients_keep_their_dtypes(dtype):
    operands = [torch.randn(shape, requires_grad=True) for shape in ((9, 40), (7, 40), (7,))]
    rounded = [t.detach().to(dtype).double().requires_grad_() for t in operands]
    upstream = torch.randn(9, 7, dtype=dtype)
    with processor() as calls, without_onednn(), torch.autocast("cpu", dtype):
        actual = _matmul.fastest_linear(*operands)
        actual.backward(upstream)
    assert calls == {"widened": 3}
    exact = functional.linear(*rounded)
    exact.backward(upstream.double())
    assert_rounded_once(actual, exact, dtype)
    for operand, truth in zip(operands, rounded, strict=True):
        assert operand.grad.dtype == FLOAT
        assert_rounded_once(operand.grad.to(dtype), truth.grad, dtype)


def test_second_derivatives():
    input, weight = (torch.randn(5, 4, requires_grad=True) for _ in range(2))

    def penalty_gradient(output):
        (gradient,) = torch.autograd.grad(output.sin().sum(), input, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (input, weight))

    with processor() as calls:
        actual = penalty_gradient(_matmul.fastest_linear(input, weight))
    assert calls["onednn"] > 3
    exact = penalty_gradient(input.double() @ weight.double().T)
    torch.testing.assert_close(actual, exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "operands",
    [
        (torch.ones(4, 3), torch.ones(2, 6), None),
        (torch.ones(4, 3), torch.ones(2, 3, dtype=BFLOAT), None),
        (torch.ones(4, 3), torch.ones(3), None),
        (torch.ones(4, 3), torch.ones(2, 3), torch.ones(4, 2)),
        (torch.ones(4, 3), torch.ones(2, 3).to_sparse(), None),
        (torch.ones(4, 3).to_sparse(), torch.ones(2, 3), None),
        (torch.ones(0, 3), torch.ones(2, 3), None),
        (torch.ones(4, 0), torch.ones(2, 0), None),
        (torch.ones(4, 3, device="meta"), torch.ones(2, 3, device="meta"), None),
        (torch.ones(4, 3).long(), torch.ones(2, 3).long(), None),
        (torch.ones(4, 3).double(), torch.ones(2, 3).double(), None),
    ],
)
def test_what_is_wrong_or_unusual_is_left_to_torch(operands):
    with processor():
        assert _matmul.linear_if_faster(*operands) is NotImplemented


@given(
    sizes=SIZES,
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    dtypes=st.tuples(DTYPES, DTYPES, st.sampled_from([FLOAT, torch.float64])),
    accumulate=st.booleans(),
)
@pytest.mark.parametrize("name", [None, "ice lake", "sapphire rapids"])
def test_multiply_into_rounds_nothing_and_writes_only_its_rows(
    name, sizes, layouts, dtypes, accumulate
):
    rows, depth, columns = sizes
    left, right = map(laid_out, [(rows, depth), (depth, columns)], layouts, dtypes)
    whole = torch.full((rows + 2, columns), 1 if accumulate else torch.nan, dtype=dtypes[2])
    exact = whole.double().clone()
    exact[1:-1] = left.double() @ right.double() + accumulate
    with processor(name), torch.autocast("cpu"):
        _matmul.multiply_into(whole[1:-1], left, right, accumulate)
    torch.testing.assert_close(whole.double(), exact, rtol=1e-5, atol=1e-4, equal_nan=True)


def test_bfloat16_tiles_stay_narrow_only_where_there_are_instructions():
    cpu, out = torch.device("cpu"), torch.ones(256, 256)
    left, right = torch.randn(2, 256, 256, dtype=BFLOAT)
    with processor("ice lake"):
        assert _matmul.operand_dtype(BFLOAT, cpu) == FLOAT
    with processor("sapphire rapids"):
        assert [_matmul.operand_dtype(dtype, cpu) for dtype in (BFLOAT, HALF)] == [BFLOAT, FLOAT]
        _matmul.multiply_into(out, left, right, accumulate=True)
    torch.testing.assert_close(out, 1 + (left @ right).float(), rtol=0, atol=0)
