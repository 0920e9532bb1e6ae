"""Backward's bookkeeping: accumulation, aliasing, lifetimes, and ops that users add."""

import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from fusezoo import autograd as ag
from fusezoo.autograd import Tensor, TensorOp


class Identity(TensorOp):
    """Takes its gradient rule from the test."""

    def __init__(self, rule):
        self.rule = rule

    def compute(self, a):
        return a

    def gradient(self, out_grad, node):
        return self.rule(out_grad)


def test_imports_only_numpy():
    code = "import sys, fusezoo.autograd; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_long_chain_runs_and_is_freed_without_the_collector():
    x = Tensor(1.0)
    gc.disable()
    try:
        y = -x
        first = weakref.ref(y)
        for _ in range(100_000):
            y = y + x
        y.backward()
        del y
        assert first() is None
    finally:
        gc.enable()
    assert float(x.grad) == 99_999


def test_each_rule_runs_once_however_many_paths_lead_to_it():
    calls = []
    counted = Identity(lambda gradient: calls.append(1) or gradient)
    y = x = Tensor(1.0)
    for _ in range(50):
        y = counted(y)
        y = y + y
    y.backward()
    assert (float(x.grad), len(calls)) == (2.0**50, 50)


def test_topological_order():
    a, b = Tensor(1.0), Tensor(2.0)
    product = a * b
    total = product + a
    assert ag.find_topo_sort([total, product]) == [a, b, product, total]


def test_second_backward_accumulates():
    x = Tensor([1.0, 2.0])
    square = x * x
    loss = square.sum()
    assert x.grad is None
    loss.backward()
    first = x.grad
    ag.compute_gradient_of_variables(loss, Tensor(2.0))
    assert x.grad.numpy().tolist() == [6, 12]
    assert square.grad.numpy().tolist() == [3, 3]
    assert first.numpy().tolist() == [2, 4]


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_alias_nothing(create_graph):
    a, b, out_grad = Tensor([1.0]), Tensor([2.0]), Tensor([5.0])
    (a + b).backward(out_grad, create_graph=create_graph)
    a.grad.data = [0.0]
    assert float(out_grad) == 5
    out_grad.data = [0.0]
    b.grad.numpy()[0] = 0
    assert float(b.grad) == 5


def test_gradients_do_not_keep_the_graph_alive():
    x = Tensor([1.0])
    hidden = x.exp()
    alive = weakref.ref(hidden)
    (hidden * hidden).backward()
    del hidden
    assert alive() is None
    assert (x.grad.requires_grad, x.grad.inputs) == (False, ())


def test_constants_get_no_gradient_and_record_no_graph():
    constant, x = Tensor([2.0], requires_grad=False), Tensor([3.0])
    (constant * x * x.detach()).backward()
    assert (constant.grad, float(x.grad)) == (None, 6)
    assert (constant * 2).inputs == ()
    with pytest.raises(RuntimeError, match="requires a gradient"):
        (constant * 2).backward()


def test_no_grad_is_per_thread_and_restored_after_an_error():
    x, in_thread = Tensor(1.0), []
    with ag.no_grad():
        thread = threading.Thread(target=lambda: in_thread.append(-x))
        thread.start()
        thread.join()
        assert not (-x).requires_grad
    assert in_thread[0].requires_grad
    with pytest.raises(ZeroDivisionError):
        ag.no_grad()(lambda: 1 / 0)()
    assert (-x).requires_grad


def test_arrays_changed_after_forward_do_not_reach_the_gradient():
    source, factor, index = np.array([1.0, 2.0]), np.array([3.0, 4.0]), np.array([0, 0])
    x = Tensor.from_numpy(source)
    y = (x * x * factor)[index]
    for array in (source, factor, index, x.numpy(), x.data.numpy()):
        array[:] = 1
    y.backward()
    assert x.grad.numpy().tolist() == [12, 0]


@pytest.mark.parametrize("changed", ["input", "result"])
def test_data_set_after_forward_is_an_error_that_writes_no_gradient(changed):
    x, other = Tensor([1.0]), Tensor([1.0])
    y = x.exp()
    loss = y + other
    (x if changed == "input" else y).data = [5.0]
    with pytest.raises(RuntimeError, match="after the forward pass"):
        loss.backward()
    assert other.grad is None


def test_setting_data_keeps_dtype_and_shape():
    x = Tensor([1, 2], dtype="float32")
    x.data -= np.array([0.5, 0.5])
    assert (x.dtype, x.requires_grad, x.numpy().tolist()) == (np.float32, True, [0.5, 1.5])
    with pytest.raises(ValueError, match="shape"):
        x.data = [1.0]


@pytest.mark.parametrize("out_grad", [1.0, np.ones(1), np.ones((2, 3)), Tensor(np.ones((1, 3)))])
def test_out_grad_must_have_the_shape_of_the_output(out_grad):
    with pytest.raises(ValueError, match="out_grad has shape"):
        Tensor(np.ones(3)).exp().backward(out_grad)


def test_higher_derivatives():
    x = Tensor(2.0)
    derivative, found = x**4, []
    for _ in range(5):
        x.grad = None
        derivative.backward(create_graph=True)
        derivative = x.grad
        found.append(float(derivative))
    assert found == [32, 48, 48, 24, 0]


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda g: (g, g), ValueError, "2 gradients for 1 inputs"),
        (lambda g: g.sum(), ValueError, r"shape \(\) for an input of \(3,\)"),
        (lambda g: g.numpy(), TypeError, "expected a Tensor"),
    ],
)
def test_a_faulty_rule_is_named(rule, error, message):
    with pytest.raises(error, match=f"Identity.gradient gave .*{message}"):
        Identity(rule)(Tensor(np.ones(3))).backward()


def test_an_op_cannot_write_to_its_input():
    class Careless(Identity):
        def compute(self, a):
            a += 1

    with pytest.raises(ValueError, match="read-only"):
        Careless(None)(Tensor([1.0]))
