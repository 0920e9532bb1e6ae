"""The modules around the row ops."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from fusezoo import layers, ops
from fusezoo.ops._core import native
from tests.backends import Backend
from tests.entries.rows import GELU, NORM, SUM, SUM_NORM

LAYERS = {
    "layer_norm": (lambda: layers.FusedLayerNorm(8), 1, NORM),
    "rms_norm": (lambda: layers.FusedRMSNorm(8, weight_offset=1), 1, NORM),
    "residual_bias": (lambda: layers.ResidualBias(8, torch.tensor(0.5)), 2, SUM),
    "residual_norm": (lambda: layers.ResidualNorm(8, p=0.5), 2, SUM_NORM),
    "bias_gelu": (lambda: layers.BiasGELU(8, "tanh"), 1, GELU),
}


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("compiled", [False, True])
def test_copies_train_every_parameter_in_eval_mode(name, compiled):
    make, arity, kernels = LAYERS[name]
    layer = pickle.loads(pickle.dumps(copy.deepcopy(randomized(make())))).eval()
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with Backend(native.backend()).runs(*kernels):
        output = call(*torch.randn(arity, 3, 8))
        (output[0] if name == "residual_norm" else output).exp().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    assert type(layer).__name__ in repr(layer)


@pytest.mark.parametrize(
    ("fused", "stock", "options"),
    [
        (layers.FusedLayerNorm, nn.LayerNorm, {}),
        (layers.FusedLayerNorm, nn.LayerNorm, {"bias": False, "eps": 0.1}),
        (layers.FusedLayerNorm, nn.LayerNorm, {"elementwise_affine": False}),
        (layers.FusedRMSNorm, nn.RMSNorm, {}),
        (layers.FusedRMSNorm, nn.RMSNorm, {"elementwise_affine": False, "eps": 0.1}),
    ],
)
def test_norms_are_drop_ins(fused, stock, options):
    ours, theirs = (kind((3, 4), dtype=torch.float64, **options) for kind in (fused, stock))
    assert isinstance(ours, stock)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for name, parameter in inspect.signature(stock).parameters.items():
        assert inspect.signature(fused).parameters[name].default == parameter.default
    ours.load_state_dict(randomized(theirs).state_dict())
    x = torch.randn(2, 3, 4, dtype=torch.float64)
    torch.testing.assert_close(ours(x), theirs(x))


def test_zero_centred_weight_starts_as_the_identity():
    layer, x = layers.FusedRMSNorm(8, weight_offset=1.0), torch.randn(2, 8)
    assert not layer.weight.any()
    assert torch.equal(layer(x), ops.rms_norm(x, 8))


@pytest.mark.parametrize(
    ("layer", "names"),
    [
        (layers.ResidualBias(4), ["bias"]),
        (layers.ResidualBias(4, None, bias=False), []),
        (layers.ResidualBias(4, torch.ones(1)), ["alpha", "bias"]),
        (layers.ResidualNorm(4), ["bias", "weight", "norm_bias"]),
        (layers.ResidualNorm(4, bias=False, kind="rms"), ["weight"]),
        (layers.BiasGELU(4), ["bias"]),
        (layers.BiasGELU(), []),
    ],
)
def test_parameters(layer, names):
    assert list(layer.state_dict()) == names


def test_residual_norm_drops_only_in_training():
    layer, ones = layers.ResidualNorm(64, alpha=0.0, p=0.5), torch.ones(4, 64)
    assert set(layer(ones, ones)[1].flatten().tolist()) == {0, 2}
    assert torch.equal(layer.eval()(ones, ones)[1], ones)


def test_dropout_in_place_and_in_eval():
    layer, x = layers.FusedDropout(0.5, inplace=True), torch.ones(200)
    assert layer.eval()(x) is x
    assert x.all()
    assert layer.train()(x) is x
    assert set(x.tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.ResidualBias(0), "hidden_size"),
        (lambda: layers.ResidualBias(4, torch.ones(2)), "alpha"),
        (lambda: layers.ResidualNorm(4, kind="group"), "kind"),
        (lambda: layers.ResidualNorm(4, p=1.5), "p must"),
        (lambda: layers.BiasGELU(4, "sigmoid"), "approximate"),
    ],
)
def test_bad_settings_are_refused_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()
