"""Every norm class in the installed transformers is either swapped correctly or left alone."""

import copy
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import maybe_autocast

from fusezoo.layers._swap import swap
from tests.swap.models import assert_same_results, kernels_run, randomize_vectors

WIDTH = 8
CLASS = re.compile(
    r"^class (\w*Norm\w*)\((?:torch\.)?nn\.\w+\):.*?(?=^\S)", re.DOTALL | re.MULTILINE
)


# A class that makes any of these is a piece of a network, whatever its name.
NETWORK = re.compile(
    r"nn\.(Linear|Conv|ModuleList|Embedding|Dropout|\w+Norm(\dd)?\()|self\.\w+ = [A-Z]\w+\("
)
SPECIAL_ARGUMENTS = {
    "BitGroupNormActivation": (SimpleNamespace(num_groups=2, hidden_act="relu"), WIDTH),
    "ChameleonLayerNorm": ((WIDTH, WIDTH),),
    "DINOv3ConvNextLayerNorm": (WIDTH,),
    "Gemma3nAudioCumulativeGroupNorm": (WIDTH, (WIDTH,)),
}


class AnyConfig:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return argument(name)


def argument(name):
    return AnyConfig() if name == "config" else 1e-4 if "eps" in name else WIDTH


def construct(cls):
    if cls.__name__ == "Emu3VQVAEGroupNorm":
        return cls(num_groups=2, num_channels=WIDTH)
    if cls.__name__ in SPECIAL_ARGUMENTS:
        return cls(*SPECIAL_ARGUMENTS[cls.__name__])
    required = [
        argument(name)
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and (parameter.default is parameter.empty or name == "hidden_size")
    ]
    return cls(*required)


def library_norms():
    """Builds each class from its source, as importing every model would take a minute."""
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for found in CLASS.finditer(file.read_text(encoding="utf-8")):
            if not NETWORK.search(found[0]):
                scope = {"torch": torch, "nn": nn, "F": nn.functional, "ACT2FN": ACT2FN}
                scope |= {"maybe_autocast": maybe_autocast, "__name__": __name__}
                scope["deprecate_kwarg"] = deprecate_kwarg
                scope["is_deepspeed_initialized"] = lambda: False
                exec(f"from __future__ import annotations\n{found[0]}", scope)
                yield construct(scope[found[1]])


def output_and_gradients(module, input):
    input = input.to(next(module.parameters(), input)).requires_grad_()
    output = module(input)
    upstream = torch.linspace(-1, 2, output.numel()).view(output.shape).sin().to(output)
    tensors = {"input": input, **dict(module.named_parameters())}
    gradients = torch.autograd.grad(output, [*tensors.values()], upstream, materialize_grads=True)
    return {"output": output.detach(), **dict(zip(tensors, gradients, strict=True))}


def test_every_norm_is_swapped_correctly_or_skipped():
    swapped_names, skipped_names = set(), set()
    for stock in library_norms():
        name = type(stock).__name__
        for parameter in stock.parameters():
            nn.init.ones_(parameter)  # some classes leave theirs uninitialised, perhaps NaN
        module = copy.deepcopy(randomize_vectors(stock))
        report = swap(module)
        if not report.swapped:
            assert type(module) is type(stock)
            assert "raised" not in report.skipped[""], name
            skipped_names.add(name)
            continue
        swapped_names.add(name)
        # With every side as long as the weight, a norm over the wrong dimension raises nothing.
        input = 0.02 * torch.randn(2, WIDTH, WIDTH, WIDTH) + 0.01
        with kernels_run() as kernels:
            actual = output_and_gradients(module, input)
        assert kernels, name
        if name == "EsmFold2LayerNorm":  # it needs float32 weights
            assert_same_results(actual, output_and_gradients(stock, input))
            with pytest.raises(RuntimeError, match="mixed dtype"):
                module.bfloat16()(input.bfloat16())
            continue
        assert_same_results(actual, output_and_gradients(stock.double(), input.double()))
        dtypes = [m.bfloat16()(input.bfloat16()).dtype for m in (module, stock)]
        assert dtypes[0] == dtypes[1], name
    assert len(swapped_names) > 200
    assert {"EomtLayerNorm2d", "SqueezeBertLayerNorm", "VitDetLayerNorm", "NoNorm"} <= skipped_names
