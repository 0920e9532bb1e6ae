"""What is particular to the cross-entropies. tests/entries/losses.py has the rest."""

import importlib
import math

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fusezoo import ops
from fusezoo.layers import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
from tests.backends import FLOAT_DTYPES
from tests.entries.losses import BOTH, LOSS
from tests.harness import assert_rounded
from tests.processors import processor

linear, rows, sweep = (
    importlib.import_module(f"fusezoo.ops.cross_entropy.{name}")
    for name in ("linear", "rows", "sweep")
)
INF = math.inf


def formula(logits, target, weight=None, ignore_index=-100, reduction="mean", **options):
    """In float64, with the classes last."""
    x, smoothing, cap = logits.double(), options.get("label_smoothing", 0), options.get("softcap")
    x = x if cap is None else cap * torch.tanh(x / cap)
    classes = torch.arange(x.shape[-1])
    weight = torch.ones(len(classes)).double() if weight is None else weight.double()
    counts = (target != ignore_index)[..., None]
    hits = ((target[..., None] == classes) & counts).double()
    shares = ((1 - smoothing) * hits + smoothing / len(classes) * counts.double()) * weight
    losses = (shares * (x.logsumexp(-1, keepdim=True) - x)).sum(-1)
    if reduction == "none":
        return losses
    return losses.sum() / ((hits * weight).sum() if reduction == "mean" else 1)


def loss_and_grad(backend, logits, target=(0,), dtype=torch.float32, **options):
    x = torch.as_tensor(logits, dtype=dtype).to(backend.device).requires_grad_()
    with backend.runs(*LOSS):
        loss = ops.cross_entropy(x, torch.as_tensor(target).to(x.device), **options)
        return loss.detach().cpu(), torch.autograd.grad(loss.sum(), x)[0].cpu()


def layer(backend, count=9, features=8, classes=21, dtype=torch.float32):
    shapes = (count, features), (classes, features), (classes,)
    tensors = [torch.randn(shape).to(backend.device, dtype).requires_grad_() for shape in shapes]
    target = torch.randint(classes, (count,)).masked_fill(torch.arange(count) % 3 == 1, -100)
    return tensors, target.to(backend.device)


def fused(tensors, target, **options):
    x, w, b = tensors
    return ops.linear_cross_entropy(x, w, target, linear_bias=b, **options)


def exact(tensors, target, upstream=None, **options):
    x, w, b = wide = [t.detach().double().cpu().requires_grad_() for t in tensors]
    options = {k: v.cpu() if torch.is_tensor(v) else v for k, v in options.items()}
    loss = formula(x @ w.T + b, target.cpu(), **options)
    upstream = None if upstream is None else upstream.double().cpu()
    return loss.detach(), *torch.autograd.grad(loss, wide, upstream)


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("_CPU_ROWS", "_GPU_ROWS"):
        monkeypatch.setattr(sweep, name, 16)
    for name in ("_CPU_TILE", "_GPU_TILE"):
        monkeypatch.setattr(sweep, name, 16 * 8)
    monkeypatch.setattr(sweep, "_FEWEST_LOGITS", 1)


def test_float16_sums_do_not_overflow(backend):
    loss, _ = loss_and_grad(backend, torch.zeros(1, 65536), dtype=torch.float16)
    assert loss.item() == pytest.approx(math.log(65536), rel=2e-7)
    loss, _ = loss_and_grad(backend, torch.zeros(70000, 2), [0] * 70000, torch.float16)
    assert loss.item() == pytest.approx(math.log(2), rel=2e-7)


@pytest.mark.parametrize("lead", [20, 60])
@pytest.mark.parametrize("softcap", [None, 1e6])
def test_a_confident_row_keeps_its_digits(backend, lead, softcap):
    loss, grad = loss_and_grad(backend, [[lead, 0]], softcap=softcap)
    small = math.exp(-lead)
    rel = 3e-5 if softcap else 5e-7  # the capped logit is rounded, and exp magnifies that
    assert [loss.item(), *grad[0].tolist()] == pytest.approx([small, -small, small], rel, 0)


@pytest.mark.parametrize("size", [1e8, -1e8, 3e38, torch.finfo(torch.float32).min])
def test_equal_logits_of_any_size(backend, size):
    loss, grad = loss_and_grad(backend, [[size, size]])
    assert [loss.item(), *grad[0].tolist()] == pytest.approx([math.log(2), -0.5, 0.5], 2e-7)


@pytest.mark.parametrize("masked", [-INF, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("others", [0, 3])
def test_masked_classes_count_for_nothing(backend, masked, others):
    logits = torch.full((1, 9000), masked)
    logits[0, 8999 - others :] = -200
    loss, grad = loss_and_grad(backend, logits, [8999])
    assert loss.item() == pytest.approx(math.log(others + 1), 2e-7)
    assert not grad[0, : 8999 - others].any()
    assert grad[0, -1].item() == pytest.approx(1 / (others + 1) - 1, 2e-7)


def test_a_masked_target_has_an_infinite_loss_and_a_finite_gradient(backend):
    loss, grad = loss_and_grad(backend, [[-INF, 1, 1]])
    assert (loss.item(), grad.tolist()) == (INF, [[-1, 0.5, 0.5]])
    assert loss_and_grad(backend, [[-INF, 1, 1]], label_smoothing=0.1)[0] == INF
    assert loss_and_grad(backend, [[-INF, -INF]])[0].isnan()


@pytest.mark.parametrize("poison", [math.nan, -INF, INF])
@pytest.mark.parametrize("skips", [False, True])
def test_an_ignored_row_may_hold_anything(backend, monkeypatch, poison, skips):
    loss, grad = loss_and_grad(backend, [[0, 0], [poison] * 2], [0, -100], label_smoothing=0.5)
    assert loss.item() == pytest.approx(math.log(2))
    assert grad[1].tolist() == [0, 0]

    monkeypatch.setattr(sweep, "_skips_ignored_rows", lambda _: skips)
    tensors, target = layer(backend)
    expected = exact(tensors, target)
    tensors[0].data[target == -100] = poison
    loss = fused(tensors, target)
    for found, truth in zip((loss, *torch.autograd.grad(loss, tensors)), expected, strict=True):
        assert_rounded(found, truth)


@pytest.mark.parametrize("weighted", [False, True])
def test_with_every_row_ignored_the_mean_is_nan_and_the_gradients_zero(backend, weighted):
    tensors, target = layer(backend)
    weight = torch.ones(21, device=backend.device) if weighted else None
    target.fill_(-100)
    x, w, b = tensors
    for loss in (
        fused(tensors, target, weight=weight),
        ops.cross_entropy(x @ w.T + b, target, weight),
    ):
        assert loss.isnan()
        assert not any(grad.any() for grad in torch.autograd.grad(loss, tensors))


def test_logits_inside_the_loss_are_not_rounded(backend):
    x, w = (
        torch.tensor(values, dtype=torch.bfloat16, device=backend.device)
        for values in ([[1, 1]], [[256, 1], [256, 0]])
    )
    loss = ops.linear_cross_entropy(x, w, torch.tensor([1], device=backend.device))
    assert loss.item() == pytest.approx(math.log(1 + math.e), 2e-7)


@pytest.mark.parametrize("operand", [torch.float32, torch.float16], ids=str)
def test_a_loss_scale_saves_small_float16_gradients(backend, monkeypatch, operand):
    monkeypatch.setattr(linear, "_operand", lambda *_: operand)
    x = torch.ones(1, 1, dtype=torch.float16, device=backend.device)
    w = x.new_zeros(16384, 1).requires_grad_()
    (ops.linear_cross_entropy(x, w, x.new_zeros(1).long()) * 1024).backward()
    assert w.grad[:, 0].tolist() == [-1024] + [0.0625] * 16383


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "label_smoothing": 0.1}], ids=len)
@pytest.mark.parametrize("classes", [21, 1031])
def test_products_in_16_bits_as_on_a_gpu(kernel_backend, monkeypatch, dtype, options, classes):
    monkeypatch.setattr(linear, "_operand", lambda *_: dtype)
    tensors, target = layer(kernel_backend, classes=classes, dtype=dtype)
    upstream = torch.rand(9, device=target.device) * 300
    options = {**options, "reduction": "none", "weight": torch.rand(classes).to(target.device) * 9}
    with kernel_backend.runs(LOSS[0], BOTH):
        loss = fused(tensors, target, **options)
        grads = torch.autograd.grad(loss, tensors, upstream)
    expected = exact(tensors, target, upstream, **options)
    assert_rounded(loss, expected[0])
    for found, truth in zip(grads, expected[1:], strict=True):
        # The logits' gradient is rounded once, and then the result.
        assert (found.cpu() - truth).norm() < torch.finfo(dtype).eps * truth.norm()


@pytest.mark.parametrize("name", ["sapphire rapids", "haswell", "zen 5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs x86")
def test_each_processors_library(name, dtype):
    x, w = torch.randn(192, 256).to(dtype), (torch.randn(4096, 256) / 16).to(dtype)
    tensors = [t.requires_grad_() for t in (x, w, torch.randn(4096).to(dtype))]
    target = torch.randint(4096, (192,))
    with processor(name) as products:
        loss = fused(tensors, target)
    assert bool(products["onednn"]) == ((name, dtype) == ("zen 5", torch.float32))
    found = loss, *torch.autograd.grad(loss, tensors)
    for value, truth in zip(found, exact(tensors, target), strict=True):
        assert (value - truth).norm() < 2 * max(torch.finfo(dtype).eps, 5e-7) * truth.norm()


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("skips", [False, True])
def test_any_options_over_many_chunks(backend, monkeypatch, skips):
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies
    monkeypatch.setattr(sweep, "_skips_ignored_rows", lambda _: skips)
    choices = {
        "reduction": st.sampled_from(["mean", "sum", "none"]),
        "label_smoothing": st.sampled_from([0.0, 0.1, 1.0]),
        "softcap": st.sampled_from([None, 0.5, 30.0]),
        "ignore_index": st.sampled_from([-100, 0]),
    }

    @hypothesis.given(
        st.fixed_dictionaries(choices),
        st.tuples(st.integers(1, 50), st.integers(1, 9), st.integers(2, 70)),
        st.sampled_from(FLOAT_DTYPES),
        st.booleans(),
        st.integers(0, 2**31),
    )
    def holds(options, sizes, dtype, weighted, seed):
        torch.manual_seed(seed)
        tensors, target = layer(backend, *sizes, dtype)
        target[0] = 1
        target[target < 0] = options["ignore_index"]
        if weighted:
            options["weight"] = torch.rand(sizes[2], device=backend.device) + 0.5
        if backend.name == "cuda":
            monkeypatch.setattr(linear, "_operand", lambda x, _: linear.compute_dtype(x.dtype))
        loss = fused(tensors, target, **options)
        upstream = torch.randn_like(loss)
        found = loss, *torch.autograd.grad(loss, tensors, upstream)
        for value, truth in zip(found, exact(tensors, target, upstream, **options), strict=True):
            assert_rounded(value, truth, scale=max(truth.abs().max().item(), sizes[0] ** 0.5))

    holds()


def test_small_terms_of_the_weights_gradient_are_kept_and_none_is_denormal(backend):
    w = torch.tensor([[0.0], [-40], [-80], [-95], [0]], device=backend.device, requires_grad=True)
    ops.linear_cross_entropy(w.new_ones(1, 1), w, w.new_zeros(1).long()).backward()
    expected = [-0.5, math.exp(-40) / 2, math.exp(-80) / 2]
    assert w.grad[:3, 0].tolist() == pytest.approx(expected, 5e-7, 0)
    assert backend.name == "reference" or w.grad[3] == 0


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_second_backward_pass_scales_once(backend, reduction):
    tensors, target = layer(backend)
    loss = fused(tensors, target, reduction=reduction) * 3
    first = torch.autograd.grad(loss, tensors, retain_graph=True)
    copies = [grad.clone() for grad in first]
    assert all(map(torch.equal, torch.autograd.grad(loss, tensors), copies))
    assert all(map(torch.equal, first, copies))


def test_a_tied_weight_gets_both_gradients(backend):
    (_, w, b), target = layer(backend, dtype=torch.float64)
    tokens = torch.arange(9, device=backend.device)
    found = torch.autograd.grad(fused((w[tokens], w, b), target), w)[0]
    _, rows_grad, weight_grad, _ = exact((w[tokens], w, b), target)
    assert_rounded(found, weight_grad.index_add(0, tokens.cpu(), rows_grad))


@pytest.mark.parametrize(("frozen", "products"), [((), 3), ((1,), 2), ((0, 1), 1), ((0, 1, 2), 1)])
def test_no_product_is_spent_on_an_ignored_row_or_a_frozen_tensor(frozen, products):
    tensors = [torch.randn(s) for s in ((90, 8), (21, 8), (21,))]
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index not in frozen)
    target = torch.arange(90).masked_fill(torch.arange(90) >= 10, -100)
    count = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=count) as counter:
        loss = fused(tensors, target)
        if loss.requires_grad:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * 10 * 8 * 21


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        if torch.is_tensor(output):
            self.elements = max(self.elements, output.numel())
        return output


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_does_not_grow_with_the_tokens(reduction):
    for count in (576, 1536):
        x, w = torch.randn(count, 2, requires_grad=True), torch.randn(12000, 2, requires_grad=True)
        with _Largest() as largest:
            target = torch.zeros(count, dtype=torch.long)
            ops.linear_cross_entropy(x, w, target, reduction=reduction).sum().backward()
        assert largest.elements == 192 * 12000


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 5, 3), (2, 5, 3, 4)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_shapes_are_torchs(backend, shape, reduction):
    x, weight = torch.randn(shape, dtype=torch.float64), torch.rand(5, dtype=torch.float64)
    axis = min(1, x.dim() - 1)
    options = {"reduction": reduction, "label_smoothing": 0.2}
    for target in x.sin().argmax(axis), x.cos().softmax(axis):
        found = ops.cross_entropy(*(t.to(backend.device) for t in (x, target, weight)), **options)
        torch.testing.assert_close(
            found.cpu(), functional.cross_entropy(x, target, weight, **options)
        )


def test_the_linear_form_takes_leading_dimensions_small_integers_and_probabilities():
    x, w, target = torch.randn(2, 3, 4), torch.randn(7, 4), torch.randint(7, (2, 3))
    expected = formula(x @ w.T, target, reduction="none")
    for given in (target, target.to(torch.uint8), functional.one_hot(target, 7).float()):
        assert_rounded(ops.linear_cross_entropy(x, w, given, reduction="none"), expected)
    assert_rounded(ops.linear_cross_entropy(x[0, 0], w, target[0, 0]), expected[0, 0])


def test_class_weights_may_be_learned():
    x, weight = (torch.rand(s, dtype=torch.float64, requires_grad=True) for s in ((3, 4), (4,)))
    target = torch.tensor([0, 3, 3])
    assert torch.autograd.gradcheck(lambda *t: ops.cross_entropy(t[0], target, t[1]), (x, weight))


@pytest.mark.parametrize("stray", [5, -1, 2**40])
def test_a_target_out_of_range(backend, stray):
    x, target = torch.zeros(2, 5), torch.tensor([0, stray])
    for call in (ops.cross_entropy, lambda x, t: ops.linear_cross_entropy(x, torch.eye(5), t)):
        with pytest.raises(ValueError, match=f"target {stray} is out of range for 5 classes"):
            call(x, target)
    problem = x.to(backend.device), target.to(backend.device), None, -100, 0.0, 0.0
    if backend.name in ("cuda", "emulator"):
        losses = rows.both_kernel(problem[0].new_ones(2), 1.0, None, *problem)
        assert losses.isnan().tolist() == problem[0].isnan().all(1).tolist() == [False, True]
    elif backend.name != "reference":  # as under torch.compile
        with pytest.raises(RuntimeError, match=f"target {stray} is out of range"):
            rows.forward_kernel(*problem)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": [0, 1]}, TypeError, "target must be a Tensor"),
        ({"target": torch.zeros(2)}, TypeError, "target must hold integer class indices"),
        ({"target": torch.zeros(3).long()}, ValueError, r"target must have shape \(2,\)"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape \(5,\)"),
        ({"linear_bias": torch.ones(4)}, ValueError, r"linear_bias must have shape \(5,\)"),
        ({"linear_weight": torch.ones(3, 5)}, ValueError, r"linear_weight must have shape"),
        ({"reduction": "max"}, ValueError, "reduction must be 'mean' or 'sum' or 'none'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be a finite number"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"ignore_index": 1.0}, TypeError, "ignore_index must be an int"),
    ],
)
def test_errors_name_the_argument(change, error, message):
    given = {"linear_weight": torch.ones(5, 3), "target": torch.zeros(2).long()}
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        ops.linear_cross_entropy(torch.ones(2, 3), **given | change)


def test_inductor_takes_any_number_of_rows(kernel_backend):
    if kernel_backend.name != "baseline":
        pytest.skip("once is enough")
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, dynamic=True)
    for count in (9, 14):
        tensors, target = layer(kernel_backend, count)
        with kernel_backend.runs(BOTH):
            loss = compiled(tensors, target)
            found = loss, *torch.autograd.grad(loss, tensors)
        for value, truth in zip(found, exact(tensors, target), strict=True):
            assert_rounded(value, truth)


def test_the_modules_stand_in_for_torchs(backend):
    options = {"weight": torch.rand(7), "ignore_index": 2, "label_smoothing": 0.1}
    x, target = torch.randn(6, 4), torch.arange(6)
    head = FusedLinearCrossEntropyLoss(4, 7, bias=True, softcap=3.0, **options)
    if hasattr(torch.nn, "LinearCrossEntropyLoss"):
        head.load_state_dict(
            torch.nn.LinearCrossEntropyLoss(4, 7, bias=True, **options).state_dict()
        )
    criterion = FusedCrossEntropyLoss(softcap=3.0, **options)
    assert isinstance(criterion, torch.nn.CrossEntropyLoss)
    expected = formula(head.linear(x), target, softcap=3.0, **options).detach()
    head, criterion, x, target = (each.to(backend.device) for each in (head, criterion, x, target))
    with backend.runs(BOTH):
        assert_rounded(head(x, target), expected)
    with backend.runs(LOSS[0]):
        assert_rounded(criterion(head.linear(x), target), expected)
