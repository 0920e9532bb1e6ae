"""Rotations as users write them. Their names say nothing, except where a report is wanted."""

import copy
import pickle
import sys
from types import FunctionType

import pytest
import torch
from torch import nn

from fusezoo.layers import register_swap_rule, swap
from tests.swap.models import kernels_run

BATCH, HEADS, LENGTH, WIDTH = 2, 3, 9, 12
CALLS = []
OFFSET = 0


def other_half(x):
    a, b = x.chunk(2, dim=-1)
    return torch.cat((-b, a), dim=-1)


def doubled_tables(x, cos, sin):
    return x * cos + other_half(x) * sin


def long_tables(x, cos, sin):
    _, _, length, width = x.shape
    if width % 2:
        raise ValueError(f"odd width {width}")
    cos, sin = cos[:length].unsqueeze(0).unsqueeze(0), sin[:length].unsqueeze(0).unsqueeze(0)
    return (x * cos + other_half(x) * sin).to(dtype=x.dtype)


def backwards(x, cos, sin):
    half = x.shape[3] // 2
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * cos + b * sin, b * cos - a * sin], 3)


def doubled_backwards(x, cos, sin):
    return x * cos - other_half(x) * sin


def neighbours(x, sin, cos):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = x[..., 1::2] * cos + x[..., 0::2] * sin
    return out


def as_complex(x, turns):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    shape = [size if dim > 1 else 1 for dim, size in enumerate(pairs.shape)]
    return torch.view_as_real(pairs * turns.view(*shape)).flatten(3)


def stacked(x, table):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table[..., 0], table[..., 1]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def on_a_part(x, cos, sin, heads=1):
    turned = cos.shape[-1]
    front = doubled_tables(x[..., :turned], cos.unsqueeze(heads), sin.unsqueeze(heads))
    return torch.cat([front, x[..., turned:]], -1)


class Attention(nn.Module):
    def forward(self, *args, **kwargs):
        return self.embed(*args, **kwargs)

    def embed(self, *args, **kwargs):
        return apply_rope(*args, **kwargs)


apply_rope = doubled_tables


@pytest.fixture
def using(monkeypatch):
    return lambda function: monkeypatch.setattr(sys.modules[__name__], "apply_rope", function)


def table(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def rotations_run(swapped, *tables, **options):
    """Compares values, strides and gradients with stock's."""
    x = table(BATCH, LENGTH, HEADS, WIDTH).transpose(1, 2).requires_grad_()
    with kernels_run() as kernels:
        found, expected = (module(x, *tables, **options) for module in (swapped, Attention()))
    assert found.stride() == expected.stride()
    grad = torch.randn_like(found)
    torch.testing.assert_close(*([y, torch.autograd.grad(y, x, grad)] for y in (found, expected)))
    return kernels.get("rotary", 0)


@pytest.mark.parametrize(
    ("function", "tables"),
    [
        (doubled_tables, lambda: table(2, BATCH, 1, LENGTH, WIDTH)),
        (long_tables, lambda: table(2, 50, WIDTH)),
        (backwards, lambda: table(2, 1, 1, LENGTH, WIDTH // 2)),
        (doubled_backwards, lambda: table(2, LENGTH, WIDTH)),
        (neighbours, lambda: table(2, LENGTH, WIDTH // 2)),
        (as_complex, lambda: table(1, LENGTH, WIDTH // 2, dtype=torch.complex128)),
        (stacked, lambda: table(1, LENGTH, WIDTH // 2, 2)),
        (on_a_part, lambda: table(2, BATCH, LENGTH, 8)),
    ],
)
def test_a_rotation_is_known_by_what_it_computes(using, function, tables):
    using(function)
    swapped = Attention()
    assert swap(swapped).swapped == {"": "rotary"}
    assert rotations_run(swapped, *tables()) == 1
    assert apply_rope is function


def test_a_call_unlike_the_probes_runs_the_models_own_function(using):
    using(on_a_part)
    swapped = Attention()
    swap(swapped)
    assert rotations_run(swapped, *table(2, BATCH, HEADS, 8), heads=2) == 1
    assert rotations_run(swapped, *table(2, HEADS, LENGTH, 8), heads=0) == 0
    assert rotations_run(swapped, table(BATCH, LENGTH, 8), table(1, LENGTH, 8)) == 0
    with pytest.raises(RuntimeError, match="must match the size"):
        swapped(table(BATCH, HEADS, LENGTH, WIDTH), *table(2, BATCH, LENGTH + 1, 8))
    with pytest.raises(TypeError, match="unexpected keyword"):
        swapped(table(BATCH, HEADS, LENGTH, WIDTH), *table(2, BATCH, LENGTH, 8), head=1)


def test_the_output_has_stocks_dtype_and_tables_get_their_gradient():
    swapped = Attention()
    swap(swapped)
    x, tables = table(1, 1, 3, 4, dtype=torch.bfloat16), table(2, 3, 4, dtype=torch.float32)
    with kernels_run() as kernels:
        torch.testing.assert_close(swapped(x, *tables), doubled_tables(x, *tables))
    assert kernels == {"rotary": 1}
    assert torch.autograd.gradcheck(swapped, [t.double().requires_grad_() for t in (x, *tables)])


@pytest.mark.parametrize("name", ["apply_rope", "other_half"])
def test_a_function_that_is_patched_later_runs(monkeypatch, name):
    swapped, tables = Attention(), table(2, LENGTH, WIDTH)
    swap(swapped)
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], name, lambda x, *_: 2 * x)
        assert rotations_run(swapped, *tables) == 0
    assert rotations_run(copy.deepcopy(swapped), *tables) == 1


def logs(x, cos, sin):
    CALLS.append(x)
    return doubled_tables(x, cos, sin)


def when_short(x, cos, sin):
    return doubled_tables(x, cos, sin) if x.shape[-2] < 4096 else x


def unless_decoding(x, cos, sin):
    return doubled_tables(x, cos, sin) if x.shape[-2] > 1 else x


def by_a_global(x, cos, sin):
    return doubled_tables(x, cos, sin) + OFFSET


def overwrites(x, cos, sin):
    x[...] = doubled_tables(x, cos, sin)
    return x


def reflects(x, cos, sin):
    return x * cos + x.flip(-1) * sin


def stops_the_gradient(x, cos, sin):
    return doubled_tables(x.detach(), cos, sin)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (logs, "also uses CALLS"),
        (when_short, "the number 4096"),
        (by_a_global, "also uses OFFSET"),
        (stops_the_gradient, "also uses detach"),
        (torch.no_grad()(doubled_tables), "is decorated"),
        *((function, "is not a rotation") for function in (unless_decoding, overwrites, reflects)),
    ],
)
def test_what_a_probe_cannot_vouch_for_is_left_and_listed(using, function, reason):
    using(function)
    state = torch.get_rng_state()
    assert reason in swap(Attention()).skipped[""]
    assert not CALLS
    assert torch.equal(torch.get_rng_state(), state)


def test_a_second_rotation_that_is_left_is_named(using):
    class Either(nn.Module):
        def forward(self, *args):
            return (doubled_tables if self.training else apply_rope)(*args)

    using(reflects)
    assert swap(Either()).swapped[""].startswith("rotary, but its apply_rope is not a rotation")


def test_the_same_text_over_another_helper_is_probed_anew(using):
    swap(Attention())
    using(FunctionType(doubled_tables.__code__, {"other_half": lambda x: x.flip(-1)}))
    assert "is not a rotation" in swap(Attention()).skipped[""]


def test_a_class_that_was_opted_out_is_left():
    with register_swap_rule(Attention, None):
        assert not swap(Attention()).swapped


class ByMethods(nn.Module):
    def forward(self, x, cos, sin):
        return self.turn(x.sin(), cos, sin)

    def turn(self, x, cos, sin):
        return x * cos + self.partners(x) * sin

    partners = staticmethod(other_half)


class ByStaticMethods(ByMethods):
    def forward(self, x, cos, sin):
        return type(self).turn(x.sin(), cos, sin)

    @staticmethod
    def turn(x, cos, sin):
        return x * cos + ByStaticMethods.partners(x) * sin


class ByItself(ByMethods):
    forward = ByMethods.turn


@pytest.mark.parametrize("cls", [ByMethods, ByStaticMethods, ByItself])
def test_a_method_may_be_the_rotation(cls, monkeypatch):
    swapped = cls()
    assert swap(swapped).swapped == {"": "rotary"}
    arguments = table(BATCH, HEADS, LENGTH, WIDTH), *table(2, LENGTH, WIDTH)

    def rotations(module):
        with kernels_run() as kernels:
            torch.testing.assert_close(module(*arguments), cls()(*arguments))
        return kernels.get("rotary", 0)

    assert rotations(swapped) == rotations(pickle.loads(pickle.dumps(swapped))) == 1
    assert rotations(torch.compile(swapped, fullgraph=True, backend="aot_eager")) == 1
    monkeypatch.setattr(cls, "partners", staticmethod(torch.neg))
    assert rotations(swapped) == 0


def test_a_method_that_is_patched_on_the_instance_runs():
    swapped, arguments = ByMethods(), (table(BATCH, HEADS, LENGTH, WIDTH), *table(2, LENGTH, WIDTH))
    swap(swapped)
    swapped.partners = torch.zeros_like
    torch.testing.assert_close(swapped(*arguments), arguments[0].sin() * arguments[1])


def test_a_method_that_reads_a_setting_keeps_reading_it():
    class Scaled(nn.Module):
        dim = 1

        def forward(self, *args):
            return self.rope(*args)

        def rope(self, x, cos, sin):
            return doubled_tables(x, cos, sin) * self.dim

    swapped = Scaled()
    swap(swapped)
    swapped.dim, arguments = 2, (table(BATCH, HEADS, LENGTH, WIDTH), *table(2, LENGTH, WIDTH))
    torch.testing.assert_close(swapped(*arguments), 2 * doubled_tables(*arguments))
