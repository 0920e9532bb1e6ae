"""SwiGLU and GeGLU at the ends of the range, and on operands that lie apart."""

import math
from decimal import Context, Decimal, localcontext

import pytest
import torch

from fusezoo import ops
from fusezoo.layers import GeGLU, SwiGLU
from fusezoo.ops._gated_linear import gated_linear
from fusezoo.ops.reference.gates import GELU, SILU
from tests.backends import FLOAT_DTYPES
from tests.entries.gates import GATE
from tests.harness import assert_rounded

GATES = {
    "silu": ops.swiglu,
    "gelu": ops.geglu,
    "tanh": lambda gate, up: ops.geglu(gate, up, "tanh"),
}
every_gate = pytest.mark.parametrize("name", GATES)


def activation(name, x):
    """Value and slope as decimals, which neither overflow nor underflow."""
    x = Decimal(x)
    if name == "gelu":
        density = (-x * x / 2).exp() / Decimal(2 * math.pi).sqrt()
        share = Decimal(math.erfc(-float(x) / math.sqrt(2)) / 2)
        if x < -30:  # Laplace's continued fraction
            fraction = -x
            for k in range(40, 0, -1):
                fraction = -x + k / fraction
            share = density / fraction
        return x * share, share + x * density
    inner, rate = x, 1
    if name == "tanh":
        scale, cubic = Decimal(8 / math.pi).sqrt(), Decimal("0.044715")
        inner, rate = scale * (x + cubic * x**3), scale * (1 + 3 * cubic * x * x)
    share, rest = 1 / (1 + (-inner).exp()), 1 / (1 + inner.exp())
    return x * share, share * (1 + x * rate * rest)


def exact(name, gates, ups, grads):
    """Rows of outputs and of both gradients."""
    rows = []
    with localcontext(Context(prec=40)):
        for gate, up, grad in zip(gates.tolist(), ups.tolist(), grads.tolist(), strict=True):
            (value, slope), up, grad = activation(name, gate), Decimal(up), Decimal(grad)
            rows.append([float(value * up), float(grad * up * slope), float(grad * value)])
    return torch.tensor(rows, dtype=torch.float64).T


def computed(function, backend, gate, up, grad):
    gate, up = (t.detach().to(backend.device).requires_grad_() for t in (gate, up))
    with backend.runs(*GATE):
        output = function(gate, up)
        grads = torch.autograd.grad(output, (gate, up), grad.to(backend.device))
    return torch.stack([output.detach(), *grads]).cpu()


def test_float16_gradient_whose_first_product_overflows(backend):
    operands = torch.tensor([[-12.0], [300], [300]], dtype=torch.float16)
    assert computed(ops.swiglu, backend, *operands)[1].item() == pytest.approx(-6.0827, abs=2e-3)


@every_gate
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_huge_gates_saturate(name, dtype, backend):
    huge = min(2e19, torch.finfo(dtype).max)
    gate = torch.tensor([huge, -huge, math.inf, -math.inf], dtype=dtype)
    found = computed(GATES[name], backend, gate, torch.ones_like(gate), torch.ones_like(gate))
    assert found.tolist() == [gate.relu().tolist(), [1, 0, 1, 0], gate.relu().tolist()]


@every_gate
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_large_factors_lift_a_gate_out_of_its_far_tail(name, dtype, backend):
    info, wide = torch.finfo(dtype), dtype is torch.float64
    if wide and backend.name == "reference":
        pytest.skip("the reference has no wider dtype to compute in")
    deepest = {"silu": (330, 2500), "gelu": (26, 72), "tanh": (17, 33)}[name][wide]
    gate = -2 - torch.rand(600, dtype=torch.float64) * deepest
    sizes = 17 * (info.max / 17) ** torch.rand(2, 600, dtype=torch.float64)
    operands = [t.to(dtype) for t in (gate, *(sizes * torch.randn(2, 600).sign()))]
    expected = exact(name, *operands)
    assert (expected[1].abs() > info.tiny).sum() > 100
    found = computed(GATES[name], backend, *operands)
    # The tanh form's exponent is a rounded cubic of up to 300, or 2,400.
    rtol = max(info.eps, 2e-12 if wide else 1e-4 if name == "tanh" else 2e-6)
    torch.testing.assert_close(found, expected.to(dtype), rtol=rtol, atol=16 * info.tiny * info.eps)


@every_gate
def test_negative_gates_keep_their_relative_accuracy(name, backend):
    gate = torch.linspace(-79 if name == "silu" else -9.9, -2, 300)
    operands = gate, torch.randn(300), torch.randn(300)
    found = computed(GATES[name], backend, *operands).double()
    torch.testing.assert_close(found, exact(name, *operands), rtol=2e-6, atol=1e-44)


@every_gate
def test_a_result_does_not_depend_on_its_neighbours(name, backend):
    gate, up, grad = torch.randn(3, 200) * 5
    expected = computed(GATES[name], backend, gate, up, grad)
    gate[::7], up[::7], grad[::7] = -90, 1e30, 1e30
    others = torch.arange(200) % 7 > 0
    found = computed(GATES[name], backend, gate, up, grad)
    assert torch.equal(found[:, others], expected[:, others])


def copies(function):
    with torch.profiler.profile() as profile:
        function()
    return [event.name for event in profile.events() if event.name in ("aten::copy_", "aten::cat")]


@pytest.mark.parametrize("width", [8, 40, 2056])
def test_halves_of_a_joint_projection_are_not_copied(width, kernel_backend):
    joint = torch.randn(3, 5, 2 * width, device=kernel_backend.device, requires_grad=True)
    grad = torch.randn(3, 5, width, device=kernel_backend.device)
    up, gate = joint.chunk(2, -1)
    assert not copies(lambda: torch.autograd.grad(ops.swiglu(gate, up), (gate, up), grad))
    assert not copies(lambda: torch.autograd.grad(SwiGLU()(joint), joint, grad))
    dense = [t.contiguous() for t in (gate, up)]
    assert torch.equal(ops.swiglu(gate, up), ops.swiglu(*dense))
    found = torch.autograd.grad(ops.swiglu(gate, up), (gate, up), grad)
    assert all(map(torch.equal, found, torch.autograd.grad(ops.swiglu(*dense), dense, grad)))


def test_transposed_operands_keep_their_strides(kernel_backend):
    gate, up = torch.randn(2, 3, 4, 5, 8, device=kernel_backend.device).transpose(2, 3)
    assert not copies(lambda: ops.geglu(gate, up))
    assert ops.geglu(gate, up).stride() == (gate * up).stride()


def test_modules_take_one_tensor_or_two():
    joint = torch.randn(3, 10, dtype=torch.float64)
    gate, up = joint.chunk(2, -1)
    inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
    for module, share in [
        (SwiGLU(), gate.sigmoid()),
        (GeGLU(), torch.special.ndtr(gate)),
        (GeGLU("tanh"), (1 + inner.tanh()) / 2),
    ]:
        assert_rounded(module(joint), gate * share * up)
        assert_rounded(module(gate, up), gate * share * up)
        traced = torch.fx.symbolic_trace(torch.nn.Sequential(module))
        assert torch.equal(traced(joint), module(joint))
    assert SwiGLU()(torch.randn(3, 0)).shape == (3, 0)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors(layout):
    parts = [torch.randn(2, 16), torch.randn(5, 16)]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    pairs = zip(ops.swiglu(nested, nested * 2).unbind(), SwiGLU()(nested).unbind(), strict=True)
    for part, (of_two, of_one) in zip(parts, pairs, strict=True):
        assert torch.equal(of_two, ops.swiglu(part, part * 2))
        assert torch.equal(of_one, SwiGLU()(part))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.swiglu(x, x[:1]), ValueError, r"up must have shape \(2, 3\), got \(1, 3\)"),
        (lambda x: ops.swiglu(x, None), TypeError, "swiglu: up must be a Tensor, got NoneType"),
        (lambda x: ops.geglu(x.long(), x), TypeError, "geglu: gate must be float16"),
        (lambda x: ops.geglu(x, x.to("meta")), ValueError, "up must be on the input's device"),
        (lambda x: ops.geglu(x, x, "Tanh"), ValueError, "approximate must be 'none' or 'tanh'"),
        (lambda x: GeGLU("fast"), ValueError, "GeGLU: approximate must be"),
        (lambda x: SwiGLU()(x), ValueError, r"must be even, got shape \(2, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(2, 3))


@pytest.mark.parametrize("p", [0, 0.3])
@pytest.mark.parametrize("joint", [False, True])
def test_gate_and_linear_layer_save_only_their_inputs(joint, p, kernel_backend):
    def draw(*shape):
        return torch.randn(shape, dtype=torch.float64).to(kernel_backend.device).requires_grad_()

    inputs = both, weight, bias = draw(2, 3, 16), draw(5, 8), draw(5)
    gate, up = both.chunk(2, -1)
    torch.manual_seed(1)
    expected = ops.dropout(gate * gate.sigmoid() * up, p) @ weight.T + bias
    saved, operands = [], (both, None) if joint else (gate, up)
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = gated_linear(*operands, weight, bias, SILU, p)
    assert sum(t.numel() for t in saved if t.is_floating_point()) == sum(t.numel() for t in inputs)
    grad = torch.randn_like(found)
    results = [(y, *torch.autograd.grad(y, inputs, grad)) for y in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_gate_and_linear_layer_have_second_derivatives():
    def function(*tensors):
        torch.manual_seed(0)
        return gated_linear(*tensors, GELU, 0.25)

    shapes = (2, 3), (2, 3), (4, 3), (4,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(function, inputs)
