"""What a swap keeps, and its undoing."""

import copy
import io
import pickle
from inspect import signature

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.trainer_pt_utils import get_parameter_names

from fusezoo.layers import FusedLayerNorm
from fusezoo.layers._swap import SwapError, retype, swap
from tests.swap import norms
from tests.swap.models import NAMES, build, classes, kernels_run, main_output, twins


def snapshot(model):
    """Every object that any module holds, by identity."""
    return [
        (path, id(module), name, id(value), list(map(id, value.values())) if is_table else None)
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        for is_table in [isinstance(value, dict)]
    ]


@pytest.mark.parametrize("name", NAMES)
def test_only_classes_change_and_undo_puts_them_back(name):
    model, inputs = build(name)
    expected = main_output(model(**inputs))
    objects, stock, rng = snapshot(model), classes(model), torch.get_rng_state()
    weights = copy.deepcopy(model.state_dict())

    report = swap(model)
    fused = classes(model)
    assert fused != stock
    assert all(map(issubclass, fused, stock))
    for new, old in zip(fused, stock, strict=True):
        assert list(signature(new.forward).parameters) == list(signature(old.forward).parameters)
    assert snapshot(model) == objects
    assert torch.equal(torch.get_rng_state(), rng)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    second = swap(model)
    assert not second.swapped
    second.undo()
    assert classes(model) == fused

    report.undo()
    report.undo()
    assert classes(model) == stock
    assert snapshot(model) == objects
    assert torch.equal(main_output(model(**inputs)), expected)


def test_an_earlier_optimizer_goes_on_training():
    stock, inputs = build("gpt2")
    swapped = copy.deepcopy(stock)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (stock, swapped)]
    swap(swapped)
    for model, optimizer in zip((stock, swapped), optimizers, strict=True):
        model(**inputs).loss.backward()
        optimizer.step()
    torch.testing.assert_close(swapped.state_dict(), stock.state_dict())


def test_a_shared_module_with_a_hook():
    norm = nn.LayerNorm(4)
    calls = []
    norm.register_forward_hook(lambda module, *_: calls.append(module))
    model = nn.Sequential(norm, nn.Sequential(norm))
    assert list(swap(model).swapped) == ["0"]
    with kernels_run() as kernels:
        model(torch.randn(2, 4))
    assert calls == [norm, norm]
    assert kernels == {"norm": 2}


@pytest.mark.parametrize("name", ["gpt2", "bert", "gemma", "encoder"])
def test_a_model_on_meta_is_swapped_and_filled_later(name):
    stock, expected, inputs = twins(name)
    model = copy.deepcopy(stock).to("meta")
    swap(model)
    assert classes(model) == classes(expected)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.load_state_dict(stock.state_dict(), assign=True)
    for path, buffer in stock.named_buffers():
        owner, _, attribute = path.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    assert torch.equal(main_output(model(**inputs)), main_output(expected(**inputs)))


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "encoder"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load])
def test_copies_are_swapped_and_independent(name, duplicate):
    _, model, inputs = twins(name)
    expected = main_output(model(**inputs))
    twin = duplicate(model)
    assert classes(twin) == classes(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(main_output(twin(**inputs)), expected)


def test_the_names_in_old_pickles_still_resolve():
    stored = (
        b"cfusezoo.layers._swap.retype\nrestore\n(ctorch.nn\nGELU\n"
        b"cfusezoo.layers._swap.leaves\nGelu\n((tI00\nVtanh\ntRtR."
    )
    module = pickle.loads(stored)
    torch.nn.GELU.__init__(module)  # the pickle has no state
    assert repr(module).startswith("FusedGELU(")
    for name in ("leaves\nNorm", "sublayers\nPostNorm", "sublayers\nChain", "gpt2\nGPT2Block"):
        assert isinstance(pickle.loads(f"cfusezoo.layers._swap.{name}\n.".encode()), type)
    assert pickle.loads(b"cfusezoo.layers._swap.encoder_layer\nEncoderLayer\n.")


@pytest.mark.parametrize(("cls", "weight"), [(norms.TorchNorm, "weight"), (norms.Scaled, "g")])
@pytest.mark.parametrize("first", ["swap", "parametrize"])
@pytest.mark.parametrize("last", ["undo", "remove"])
def test_parametrizations_in_any_order(cls, weight, first, last):
    stock = cls()
    module = copy.deepcopy(stock)
    parametrize.register_parametrization(stock, weight, nn.Softplus())
    report = swap(module) if first == "swap" else None
    parametrize.register_parametrization(module, weight, nn.Softplus())
    report = report or swap(module)
    input = torch.randn(3, norms.WIDTH)
    with kernels_run() as kernels:
        torch.testing.assert_close(copy.deepcopy(module)(input), stock(input))
    assert kernels == {"norm": 1}
    steps = [report.undo, lambda: parametrize.remove_parametrizations(module, weight)]
    for step in reversed(steps) if last == "undo" else steps:
        step()
        torch.testing.assert_close(module(input), stock(input))
    assert type(module) is cls


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama", "gemma"])
def test_transformers_initialises_the_same(name):
    stock, swapped, _ = twins(name)
    for model in (stock, swapped):
        for holder in (*model.modules(), *model.parameters()):
            holder._is_hf_initialized = False
        torch.manual_seed(0)
        model.initialize_weights()
    torch.testing.assert_close(swapped.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_the_same_parameters_escape_weight_decay():
    model = nn.Sequential(nn.LayerNorm(8), CohereLayerNorm(8), norms.PlusOneLayerNorm())
    expected = get_parameter_names(model, [nn.LayerNorm])
    assert len(swap(model).swapped) == 3
    assert get_parameter_names(model, [nn.LayerNorm]) == expected == ["1.weight"]


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_midway_leaves_the_model_as_it_was(monkeypatch, error):
    model, _ = build("bert")
    stock = classes(model)
    apply = retype.Change.apply

    def fail_late(change):
        if change.name == "bert.encoder.layer.0.output":
            assert classes(model) != stock
            raise error
        apply(change)

    monkeypatch.setattr(retype.Change, "apply", fail_late)
    with pytest.raises(error):
        swap(model)
    assert classes(model) == stock


def test_a_forward_set_on_the_instance_is_respected():
    model = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4), nn.LayerNorm(4))
    model[0].forward = torch.tanh
    report = swap(model)
    assert "replaced on the instance" in report.skipped["0"]
    model[2].forward = torch.tanh
    with pytest.raises(SwapError, match="module '2'"):
        report.undo()
    assert type(model[1]) is FusedLayerNorm


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": {}}, "model must be an nn.Module, got dict"),
        ({"blocks": "no"}, "blocks must be True or False"),
        ({"example_inputs": "text"}, "example_inputs must be a tensor"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        swap(**{"model": nn.LayerNorm(4)} | arguments)
