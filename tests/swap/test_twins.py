"""A swapped model and its stock twin, changed alike in random ways, stay together."""

import copy
import functools
import pickle
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from fusezoo.layers import swap
from fusezoo.layers._swap.retype import stock_of
from tests.swap.models import assert_same_results, build, kernels_run, results, wrap

LINEARS = (nn.Linear, Conv1D)


def bend(value):
    if isinstance(value, tuple):
        return (bend(value[0]), *value[1:]) if value else value
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value + 0.2 * value.sin() if is_float else value


def bent(function):
    return functools.wraps(function)(lambda *args, **kwargs: bend(function(*args, **kwargs)))


class Bent(nn.Module):
    # What torch's encoder reads of a norm, while it rules out its inference path.
    eps, weight, bias = torch.nan, None, None

    def forward(self, input):
        return bend(input)


def has_setting(module):
    return bool({"eps", "variance_epsilon", "approximate", "norm_first", "p"} & vars(module).keys())


# Each change gets a model, the path of a module, a number to vary it, and a stack for its undoing.
def forward_hook(model, path, number, stack):
    module = model.get_submodule(path)
    stack.enter_context(module.register_forward_hook(lambda _, args, output: bend(output)))


def pre_hook(model, path, number, stack):
    module = model.get_submodule(path)
    stack.enter_context(module.register_forward_pre_hook(lambda _, args: bend(args)))


def backward_hook(model, path, number, stack):
    def double(_, gradients):
        return tuple(None if gradient is None else 2 * gradient for gradient in gradients)

    stack.enter_context(model.get_submodule(path).register_full_backward_pre_hook(double))


def methods(module):
    return [n for n in ("forward", "_sa_block", "_ff_block", "_norm") if hasattr(module, n)]


def patch_instance(model, path, number, stack):
    module = model.get_submodule(path)
    name = methods(module)[number % len(methods(module))]
    if name not in vars(module):
        vars(module)[name] = bent(getattr(module, name))
        stack.callback(vars(module).pop, name)


def patch_class(model, path, number, stack):
    """Both twins run this, so the patch is applied twice to their one class."""
    module = model.get_submodule(path)
    cls, name = stock_of(module), methods(module)[number % len(methods(module))]
    # An earlier patch of an instance holds the old function, and so hides this one from stock.
    if not any(isinstance(other, cls) and name in vars(other) for other in model.modules()):
        stack.enter_context(mock.patch.object(cls, name, bent(getattr(cls, name))))


def set_attribute(model, path, number, stack):
    module = model.get_submodule(path)
    eps = [0.1, torch.tensor(0.25), 1][number % 3]
    values = {"eps": eps, "variance_epsilon": eps, "approximate": "tanh", "norm_first": number % 2}
    # Masks cannot be compared, so dropout takes nothing or all.
    values["p"] = [1.0, 0, torch.tensor(1.0)][number % 3]
    for name in values.keys() & vars(module).keys():
        stack.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, values[name])


def switch_mode(model, path, number, stack):
    model.get_submodule(path).train(bool(number % 2))


def freeze(model, path, number, stack):
    model.get_submodule(path).requires_grad_(False)


def low_rank(model, path, number, stack):
    wrap(model, path)


def replace(model, path, number, stack):
    model.set_submodule(path, Bent())


def reparametrize(model, path, number, stack):
    parametrize.register_parametrization(model.get_submodule(path), "weight", Bent())


def drop_bias(model, path, number, stack):
    if not isinstance(model, nn.TransformerEncoder):  # whose inference path needs every bias
        model.get_submodule(path).bias = None


def checkpointed(model, path, number, stack):
    model.set_submodule(path, checkpoint_wrapper(model.get_submodule(path)))


def is_childless(module):
    return not list(module.children())


CHANGES = {
    forward_hook: lambda m: True,
    pre_hook: lambda m: True,
    backward_hook: is_childless,
    patch_instance: lambda m: True,
    patch_class: lambda m: not parametrize.is_parametrized(m),
    set_attribute: has_setting,
    switch_mode: lambda m: True,
    freeze: lambda m: True,
    low_rank: lambda m: type(m) in LINEARS,
    replace: lambda m: isinstance(m, nn.LayerNorm) or "GELU" in type(m).__name__,
    reparametrize: lambda m: "weight" in m._parameters,
    drop_bias: lambda m: type(m) in (nn.Linear, nn.LayerNorm),
    checkpointed: lambda m: "MLP" in type(m).__name__ or "Output" in type(m).__name__,
}
NO_DROPOUT = {
    "gpt2": {"attn_pdrop": 1e-12, "resid_pdrop": 1e-12, "embd_pdrop": 0, "use_cache": False},
    "bert": {"hidden_dropout_prob": 1e-12, "attention_probs_dropout_prob": 0},
    "vit": {"hidden_dropout_prob": 1e-12},
    "gemma": {"use_cache": False},
    "encoder": {"dropout": 1e-12},
    "pre-norm-encoder": {"dropout": 1e-12},
    "decoder": {"dropout": 1e-12},
}


@functools.cache
def originals(name):
    stock, inputs = build(name, **NO_DROPOUT[name])
    stock.use_nested_tensor = False  # torch's encoder fails on them once its layers' modes differ
    swapped = copy.deepcopy(stock.train())
    swap(swapped)
    return stock.double(), swapped.double(), inputs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NO_DROPOUT)
@settings(max_examples=12)
@given(random=st.randoms(use_true_random=False), unpickle=st.booleans())
def test_random_changes_between_calls(name, random, unpickle):
    *pair, inputs = originals(name)
    stock, swapped = pickle.loads(pickle.dumps(pair)) if unpickle else copy.deepcopy(pair)
    with kernels_run() as kernels:
        swapped(**{k: v.double() if v.is_floating_point() else v for k, v in inputs.items()})
    assert kernels
    with ExitStack() as stack:
        for _ in range(6):
            change = random.choice([*CHANGES, None])
            if change is None:
                stack.close()
            elif paths := [
                path
                for path, module in stock.named_modules()
                if ".0." in f"{path}."
                and "parametrizations" not in path
                and CHANGES[change](module)
            ]:
                path, number = random.choice(paths), random.randrange(12)
                note(f"{change.__name__} of {path}, {number}")
                for model in (stock, swapped):
                    change(model, path, number, stack)
            assert_same_results(results(swapped, inputs), results(stock, inputs), 1e-5)
