"""Gates and residual RMS norms, as users write them."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fusezoo.layers import register_swap_rule, swap
from tests.swap.models import kernels_run, randomize_vectors, wrap

WIDTH, HIDDEN, ROWS = 16, 24, 10


class Curve(nn.Module):
    slope = 1.0

    def forward(self, x):
        return x * (1 + torch.tanh(self.slope * x / 2)) / 2


class InFloat32(nn.Module):
    def forward(self, x):
        return functional.silu(x.float())


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.ab, self.c = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.f, self.drop = act or nn.SiLU(), nn.Dropout()
        self.size, self.form = HIDDEN, "tanh"

    def forward(self, x):
        return self.c(self.f(self.a(x)) * self.b(x))


def up_first(self, x):
    return self.c(self.b(x) * functional.silu(self.a(x)))


def written_out(self, x):
    gate, up = self.a(x), self.b(x)
    return self.c(gate * gate.sigmoid() * up)


def with_erf(self, x):
    gate = self.a(x)
    return self.c(torch.mul(0.5 * gate * (1 + torch.erf(gate / math.sqrt(2))), self.b(x)))


def by_setting(self, x):
    return self.c(functional.gelu(self.a(x), approximate=self.form) * self.b(x))


def in_place(self, x):
    hidden = self.f(self.a(x))
    hidden *= self.b(x)
    return self.c(hidden)


def chunked(self, x):
    gate, up = self.ab(x).chunk(2, dim=-1)
    return self.c(up * self.f(gate))


def gate_last(self, x):
    up, gate = torch.chunk(self.ab(x), 2, -1)
    return self.c(up * self.f(gate))


def split(self, x):
    parts = self.ab(x).split(self.size, dim=-1)
    return self.c(self.f(parts[0]) * parts[1])


def sliced(self, x):
    both = self.ab(x)
    return self.c(self.f(both[..., : self.size]) * both[..., self.size :])


def dropped(self, x):
    return self.c(self.drop(self.f(self.a(x)) * self.b(x)))


def cast(self, x):
    hidden = self.f(self.a(x)) * self.b(x)
    if hidden.dtype != self.c.weight.dtype:
        hidden = hidden.to(self.c.weight.dtype)
    return self.c(hidden)


def reuses_the_product(self, x):
    hidden = self.f(self.a(x)) * self.b(x)
    return self.c(hidden) + hidden.sum()


def broadcasts(self, x):
    return self.c(self.f(self.a(x)) * self.b(x[:1]))


def reuses_the_activation(self, x):
    activated = self.f(self.a(x))
    return self.c(activated * self.b(x) + activated)


def changes_the_gate(self, x):
    gate = self.a(x)
    activated = self.f(gate.view(gate.shape))
    gate.data.zero_()
    return self.c(activated * self.b(x))


def mlp(forward=Mlp.forward, act=None):
    return type("Variant", (Mlp,), {"forward": forward})(act)


def pair(block):
    swapped = copy.deepcopy(randomize_vectors(block).double().eval())
    return block, swapped, swap(swapped)


def step(block, dtype=torch.float64):
    """The output and the gradients."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, ROWS // 2, WIDTH, generator=generator).to(dtype).requires_grad_()
    output = block(x)
    upstream = torch.randn(output.shape, generator=generator).to(output.dtype)
    leaves = [x, *(p for p in block.parameters() if p.requires_grad)]
    return output, *torch.autograd.grad(output, leaves, upstream, materialize_grads=True)


def gates_run(stock, swapped, **options):
    with kernels_run() as kernels:
        torch.testing.assert_close(step(swapped, **options), step(stock, **options))
    return kernels.get("gate", 0)


def hidden_tensors_saved(block, dtype=torch.float64):
    """In units of the gate's size, counting a tensor that is saved twice as two."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        block(torch.randn(ROWS, WIDTH, dtype=dtype))
    sizes = (t.shape[1] for t in saved if t.dim() == 2 and len(t) == ROWS and t.shape[1] > WIDTH)
    return sum(sizes) / HIDDEN


@pytest.mark.parametrize(
    "forward",
    [
        *(Mlp.forward, up_first, written_out, with_erf, by_setting, in_place),
        *(chunked, gate_last, split, sliced, dropped, cast),
    ],
)
def test_a_gate_is_found_however_it_is_spelled_and_saves_two_tensors(forward):
    stock, swapped, report = pair(mlp(forward))
    assert "glu" in report.swapped[""]
    assert gates_run(stock, swapped) == 1
    assert hidden_tensors_saved(swapped) == 2 < hidden_tensors_saved(stock)


def swish(x):
    return torch.sigmoid(x) * x


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (Curve(), "swiglu"),
        (swish, "swiglu"),
        (functional.silu, "swiglu"),
        (nn.GELU(), "geglu,"),
        (functools.partial(functional.gelu, approximate="tanh"), "geglu (tanh form)"),
    ],
)
def test_an_activation_is_known_by_what_it_computes(act, name):
    stock, swapped, report = pair(mlp(act=act))
    assert report.swapped[""].startswith(name)
    assert gates_run(stock, swapped) == 1
    for block in (stock, swapped):
        del block.f
        block.f = torch.tanh
    assert gates_run(stock, swapped) == 0


@pytest.mark.parametrize("forward", [chunked, split])
def test_a_joint_projection_gets_one_gradient(forward):
    with torch.profiler.profile() as profile:
        step(pair(mlp(forward))[1])
    names = {event.name for event in profile.events()}
    assert "fusezoo::gate_backward" in names
    assert "aten::cat" not in names


def test_a_gate_without_layers_of_its_own():
    class Halves(nn.Module):
        def forward(self, x):
            x, gate = x.chunk(2, dim=-1)
            return functional.silu(gate) * x

    stock, swapped, report = pair(nn.Sequential(nn.Linear(WIDTH, 2 * HIDDEN), Halves()))
    assert (report.swapped, report.skipped) == ({"1": "swiglu"}, {})
    assert gates_run(stock, swapped) == 1


@pytest.mark.parametrize(("forward", "gates"), [(reuses_the_product, 1), (broadcasts, 0)])
def test_what_cannot_wait_is_computed_at_once(forward, gates):
    assert gates_run(*pair(mlp(forward))[:2]) == gates


@pytest.mark.parametrize(
    ("forward", "act", "reason"),
    [
        (reuses_the_activation, None, "right after the activation"),
        (changes_the_gate, None, "right after the activation"),
        (Mlp.forward, nn.SiLU(inplace=True), "works in place"),
        (Mlp.forward, type("SiLU", (Curve,), {"slope": 1.01})(), "not a plain SiLU"),
    ],
)
def test_what_is_no_gate_is_left_and_listed(forward, act, reason):
    assert reason in swap(mlp(forward, act)).skipped[""]


def test_an_activation_that_was_opted_out_is_left():
    with register_swap_rule(nn.SiLU, None):
        assert "" not in swap(mlp()).swapped


def test_settings_that_change_later_are_followed():
    stock, swapped, _ = pair(mlp(act=Curve()))
    stock.f.slope = swapped.f.slope = 2.0
    assert gates_run(stock, swapped) == 0
    stock, swapped, _ = pair(mlp(by_setting))
    stock.form = swapped.form = "none"
    assert gates_run(stock, swapped) == 0


@pytest.mark.parametrize("path", ["a", "b", "c"])
def test_an_adapter_leaves_the_gate_fused(path):
    stock, swapped, _ = pair(mlp())
    wrap(stock, path), wrap(swapped, path)
    assert gates_run(stock, swapped) == 1


@pytest.mark.parametrize(("shape", "gates"), [((1, 1), 0), ((2, 1), 1), ((1, 2), 1)])
def test_one_decoded_token_stays_with_torch(shape, gates):
    stock, swapped, _ = pair(mlp())
    x = torch.randn(*shape, WIDTH, dtype=torch.float64)
    with torch.no_grad(), kernels_run() as kernels:
        torch.testing.assert_close(swapped(x), stock(x))
    assert kernels.get("gate", 0) == gates


def test_a_frozen_layer_needs_no_product():
    stock, swapped, _ = pair(mlp())
    stock.c.requires_grad_(False), swapped.c.requires_grad_(False)
    assert gates_run(stock, swapped) == 1
    assert hidden_tensors_saved(swapped) == 2


def test_a_dropout_draws_the_same_mask_joined_or_not():
    _, swapped, _ = pair(mlp(dropped))
    results = []
    for module in (nn.Identity(), swapped.f, swapped.drop, swapped.c):
        with module.register_forward_hook(lambda *_: None):
            torch.manual_seed(0)
            results.append(step(swapped.train()))
        torch.testing.assert_close(results[-1], results[0])
    assert hidden_tensors_saved(swapped) == 2
    assert not torch.allclose(results[0][0], step(swapped.eval())[0])


def test_a_branch_on_a_dtype_is_taken_anew_at_each_call():
    stock, swapped, _ = pair(mlp(cast))
    for block in (stock, swapped):
        block.float().c.double()
    with kernels_run() as kernels:
        found, expected = (step(block, torch.float32) for block in (swapped, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert kernels == {"gate": 1}
    with torch.autocast("cpu"):
        assert hidden_tensors_saved(swapped.float(), torch.float32) == 2


def test_a_product_keeps_the_dtype_that_its_activation_gave():
    block = mlp(lambda self, x: self.f(self.a(x)) * self.b(x), InFloat32()).bfloat16()
    swap(block)
    with kernels_run() as kernels:
        assert block(torch.randn(3, WIDTH).bfloat16()).dtype is torch.float32
    assert kernels == {"gate": 1}


def test_a_checkpoint_reruns_no_more_products_than_stocks():
    def flops(block):
        x = torch.randn(ROWS, WIDTH, dtype=torch.float64)
        with FlopCounterMode(display=False) as counter:
            checkpoint(block, x, use_reentrant=False).sum().backward()
        return counter.get_total_flops()

    stock, swapped, _ = pair(mlp(up_first))
    assert flops(swapped) == flops(stock)


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.branch, self.norm, self.drop = Mlp(torch.tanh), norm, nn.Dropout()

    def forward(self, x):
        x = x + self.drop(self.branch(x))
        return self.norm(x) * x


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * (1 + self.gain)


@pytest.mark.parametrize(
    "norm",
    [nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH, 0.1, elementwise_affine=False), Centred()],
    ids=str,
)
def test_a_residual_sum_joins_its_rms_norm(norm):
    stock, swapped, report = pair(Residual(norm))
    assert report.swapped[""] == "dropout + residual + rms_norm"
    with kernels_run() as kernels:
        torch.testing.assert_close(step(swapped), step(stock))
    assert kernels == {"residual_norm": 1}
    torch.manual_seed(0)
    joined = step(swapped.train())
    for module in (swapped.norm, swapped.drop):
        with module.register_forward_hook(lambda *_: None):
            torch.manual_seed(0)
            torch.testing.assert_close(step(swapped), joined)
    x = torch.randn(WIDTH, 3, dtype=torch.float64).T
    assert swapped.eval()(x).stride() == stock(x).stride()
