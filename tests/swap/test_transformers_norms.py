"""Every norm class in the installed transformers is either swapped correctly or left alone."""

import copy
import inspect
import re
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import maybe_autocast

from fusezoo.layers._swap import swap
from tests.swap.models import kernels_run, randomize_vectors

WIDTH = 8
CLASS = re.compile(
    r"^class (\w*Norm\w*)\((?:torch\.)?nn\.\w+\):.*?(?=^\S)", re.DOTALL | re.MULTILINE
)


class AnyConfig:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return argument(name)


def argument(name):
    return AnyConfig() if name == "config" else 1e-4 if "eps" in name else WIDTH


def library_norms():
    """Builds each class from its source, as importing every model would take a minute."""
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for found in CLASS.finditer(file.read_text(encoding="utf-8")):
            scope = {"torch": torch, "nn": nn, "F": nn.functional, "ACT2FN": ACT2FN}
            scope |= {"maybe_autocast": maybe_autocast, "__name__": __name__}
            scope["deprecate_kwarg"] = deprecate_kwarg
            scope["is_deepspeed_initialized"] = lambda: False
            exec(f"from __future__ import annotations\n{found[0]}", scope)
            cls = scope[found[1]]
            arguments = [
                argument(name)
                for name, parameter in inspect.signature(cls).parameters.items()
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                and (parameter.default is parameter.empty or name == "hidden_size")
            ]
            try:
                yield cls(*arguments)
            except (AssertionError, NameError, TypeError, ValueError, KeyError, AttributeError):
                continue  # a whole sub-network, which needs its real config


def output_and_gradients(module, input):
    output = module(input)
    upstream = torch.linspace(-1, 2, output.numel()).view(output.shape).sin()
    tensors = [input, *module.parameters()]
    return output, torch.autograd.grad(output, tensors, upstream, materialize_grads=True)


def dtype_in_bfloat16(module, input):
    try:
        return module.bfloat16()(input.bfloat16()).dtype
    except RuntimeError:  # some classes need their weights in float32
        return None


def test_every_norm_is_swapped_correctly_or_skipped():
    swapped_names, skipped_names = set(), set()
    for stock in library_norms():
        name = type(stock).__name__
        for parameter in stock.parameters():
            nn.init.ones_(parameter)  # some classes leave theirs uninitialised, perhaps NaN
        module = copy.deepcopy(randomize_vectors(stock))
        if "" not in swap(module).swapped:
            assert type(module) is type(stock)
            skipped_names.add(name)
            continue
        swapped_names.add(name)
        # With every side as long as the weight, a norm over the wrong dimension raises nothing.
        input = (0.02 * torch.randn(2, WIDTH, WIDTH, WIDTH) + 0.01).requires_grad_()
        with kernels_run() as kernels:
            actual = output_and_gradients(module, input)
        assert kernels, name
        expected = output_and_gradients(stock, input)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, msg=name)
        assert dtype_in_bfloat16(module, input) == dtype_in_bfloat16(stock, input), name
    assert len(swapped_names) > 200
    assert {"EomtLayerNorm2d", "SqueezeBertLayerNorm", "VitDetLayerNorm", "NoNorm"} <= skipped_names
