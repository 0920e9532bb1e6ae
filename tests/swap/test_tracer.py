"""Blocks are recognised by what their forward does."""

import copy
import functools
import random
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from fusezoo.layers import SwapError, swap
from fusezoo.layers._swap.blocks import joins
from fusezoo.layers._swap.blocks.bytecode import Ending, ending_of
from fusezoo.layers._swap.fusion import Match, Scope
from fusezoo.layers._swap.retype import changes_for
from tests.swap.blocks import Mixing, PostNorm, Whole
from tests.swap.models import (
    assert_matches_float64,
    build,
    classes,
    kernels_run,
    randomize_vectors,
)
from tests.swap.norms import WIDTH

LOG = []


def pair(block):
    swapped = copy.deepcopy(randomize_vectors(block).double().eval())
    return block, swapped, swap(swapped)


def inputs(count):
    return torch.randn(count, 2, 3, WIDTH, dtype=torch.float64)


def variant(base, forward):
    return type("Variant", (base,), {"forward": forward})


def test_one_block_takes_both_kernels_and_follows_what_it_reads():
    stock, swapped, report = pair(Whole())
    assert report.swapped[""] == "bias + dropout + residual + norm, bias + gelu"
    x, mask = inputs(2)

    def is_joined(*args, **kwargs):
        with kernels_run() as kernels:
            torch.testing.assert_close(swapped(*args, **kwargs), stock(*args, **kwargs))
        return kernels == {"norm": 1, "residual_norm": 1, "bias_gelu": 1}

    assert is_joined(x)
    assert is_joined(x=x, shift=2)
    assert not is_joined(x, mask, shift=2)
    for name, value, stays in [("scale", 3, True), ("scale", 0, False), ("scale", 1, True)]:
        setattr(stock, name, value), setattr(swapped, name, value)
        assert is_joined(x) == stays
    stock.extra = swapped.extra = torch.tanh
    assert not is_joined(x)


def test_a_model_that_takes_tokens_is_joined():
    def forward(self, tokens):
        return nn.functional.gelu(self.a(self.embed(tokens)))

    model, tokens = variant(PostNorm, forward)(), torch.tensor([1, 2])
    model.embed = nn.Embedding(3, WIDTH)
    stock, swapped, _ = pair(model)
    with kernels_run() as kernels:
        torch.testing.assert_close(swapped(tokens), stock(tokens))
    assert kernels == {"bias_gelu": 1}


def logs(self, x, skip):
    LOG.append(x)
    return self.c(skip + self.b(self.a(x)))


def stores(self, x, skip):
    self.last = x
    return self.c(skip + self.b(self.a(x)))


def clips(self, x, skip):
    self.c.weight.data.zero_()
    return self.c(skip + self.b(self.a(x)))


def sometimes(self, x, skip):
    return self.c(skip + self.b(self.a(x))) if random.random() > 1e-9 else x


def by_mode(self, x, skip):
    return self.c(skip + self.b(self.a(x))) if torch.is_grad_enabled() else x


def by_shape(self, x, skip):
    return self.c(skip + self.b(self.a(x))) if x.shape[1] < 999 else x


def by_type(self, x, skip):
    return x if isinstance(skip, tuple) else self.c(skip + self.b(self.a(x)))


def by_identity(self, x, skip):
    return x if x is skip else self.c(skip + self.b(self.a(x)))


def by_output(self, x, skip):
    y = self.c(skip + self.b(self.a(x)))
    return x if y is None else y


def by_keyword(self, x, skip, **kwargs):
    return x if "off" in kwargs else self.c(skip + self.b(self.a(x)))


def catches(self, x, skip):
    try:
        return self.c(skip + self.b(self.a(x)))
    except RuntimeError:
        return x


def in_a_context(self, x, skip):
    with torch.no_grad():
        return self.c(skip + self.b(self.a(x)))


def in_place(self, x, skip):
    skip += self.b(self.a(x))
    return self.c(skip)


def reuses_the_branch(self, x, skip):
    branch = self.b(self.a(x))
    return self.c(skip + branch) * branch


def draws_in_between(self, x, skip):
    return self.c(self.b(self.a(x)) + self.b(skip).add_(1))


@pytest.mark.parametrize(
    "forward",
    [
        *(logs, stores, sometimes, by_mode, by_shape, by_type, by_identity, by_output, by_keyword),
        *(clips, catches, in_a_context, in_place, reuses_the_branch, draws_in_between),
    ],
)
def test_what_steps_could_not_repeat_is_left_and_listed(forward):
    block, state = variant(PostNorm, forward)(), random.getstate()
    assert "unrecognised version" in swap(block).skipped[""]
    assert not LOG
    assert block.c.weight.all()
    assert not hasattr(block, "last")
    assert random.getstate() == state


def test_a_block_that_branches_on_its_mode_says_which_is_joined():
    def forward(self, x, skip):
        return self.c(skip + self.b(self.a(2 * x if self.training else x)))

    stock, swapped, report = pair(variant(PostNorm, forward)())
    assert report.swapped[""].endswith("only in eval mode")
    stock.training = swapped.training = True
    x, skip = inputs(2)
    torch.testing.assert_close(swapped(x, skip), stock(x, skip))


def test_the_probe_refuses_a_wrong_join(monkeypatch):
    add_norm = joins.add_norm
    monkeypatch.setattr(joins, "add_norm", lambda linear, _, *rest: add_norm(None, None, *rest))
    assert "on a probe" in swap(PostNorm()).skipped[""]


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def test_a_blocks_decorators_go_on_working():
    stock, swapped, _ = pair(variant(PostNorm, torch.no_grad()(doubled(PostNorm.forward)))())
    x, skip = inputs(2)
    with kernels_run() as kernels:
        output = swapped(x, skip=skip)
    assert kernels == {"residual_norm": 1}
    assert not output.requires_grad
    torch.testing.assert_close(output, stock(x, skip))


def nested(self, x):
    return self.drop(self.out(x.flip(0))), None


def named(self, x):
    anything = self.out(x)
    other = self.drop(anything)
    return x, other


def returns_early(self, x):
    if x.dim() == 9:
        return x
    return self.drop(self.out(x))


def branches_between(self, x):
    x = self.out(x)
    if x.dim() == 9:
        x = x.tanh()
    return self.drop(x)


def projects_twice(self, x):
    return self.drop(self.out(self.out(x)))


def returns_the_projection_too(self, x):
    x = self.out(x)
    return self.drop(x), x


def goes_on(self, x):
    return self.drop(self.out(x)) * 2


@pytest.mark.parametrize(("forward", "position"), [(Mixing.forward, None), (nested, 0), (named, 1)])
def test_an_ending_is_found_however_it_is_spelled(forward, position):
    assert ending_of(forward.__code__) == Ending("out", "drop", position)


@pytest.mark.parametrize(
    "forward",
    [returns_early, branches_between, projects_twice, returns_the_projection_too, goes_on],
)
def test_an_ending_must_hold_on_every_path(forward):
    assert ending_of(forward.__code__) is None


def test_a_child_whose_decorator_changes_its_output_is_not_opened():
    block = Whole()
    block.mix = variant(Mixing, doubled(Mixing.forward))()
    stock, swapped, report = pair(block)
    assert report.swapped[""] == "bias + gelu"
    (x,) = inputs(1)
    torch.testing.assert_close(swapped(x), stock(x))


def test_without_gradients_a_block_frees_what_it_no_longer_needs():
    _, swapped, _ = pair(Whole())
    seen, alive = [], []
    swapped.first.register_forward_hook(lambda _, args, output: seen.append(weakref.ref(output)))
    swapped.down.register_forward_hook(lambda *_: alive.append(seen[0]() is not None))
    with torch.no_grad():
        swapped(*inputs(1))
    assert alive == [False]


@pytest.mark.parametrize("name", ["gpt2", "bert", "encoder"])
def test_a_second_swap_adds_what_its_options_allow(name):
    stock, inputs = build(name)
    at_once, in_turn = copy.deepcopy(stock), copy.deepcopy(stock)
    whole = swap(at_once)
    first = swap(in_turn, blocks=False)
    between = classes(in_turn)
    second = swap(in_turn, example_inputs=inputs)
    assert first.swapped | second.swapped == whole.swapped
    assert second.skipped == dict.fromkeys(first.swapped, "already fused")
    assert classes(in_turn) == classes(at_once)
    second.undo()
    assert classes(in_turn) == between
    first.undo()
    assert classes(in_turn) == classes(stock)


@dataclass(frozen=True)
class Recording(Scope):
    kind = "recording"

    def replacements(self, module, inputs):
        def record(*args, **kwargs):
            LOG.append(type(module).__name__)
            return NotImplemented

        return ((torch.Tensor.split, record),)


@pytest.mark.parametrize("path", ["transformer.h.0", "transformer.h.0.attn"])
def test_a_swapped_module_takes_a_further_fusion(path):
    stock, inputs = build("gpt2")
    model = copy.deepcopy(stock)
    report, module = swap(model), model.get_submodule(path)
    (change,) = changes_for(module, Match((Recording(),), ""))
    change.apply()
    with kernels_run() as kernels:
        assert_matches_float64(model, stock, inputs)
    assert kernels["residual_norm"] == 2
    assert [LOG.pop(), *LOG] == [type(module).__name__]
    with pytest.raises(SwapError, match="remove that first"):
        report.undo()
    change.revert()
    report.undo()
    assert classes(model) == classes(stock)
