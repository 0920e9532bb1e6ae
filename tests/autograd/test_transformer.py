"""One tiny transformer, trained twice by code that shares nothing but the model's outline."""

import numpy as np
import pytest
import torch

from fusezoo import autograd, ops
from fusezoo.autograd import Tensor
from fusezoo.optim import MergedMomentum
from tests.autograd import definitions

VOCABULARY, BATCH, CONTEXT, HEADS, WIDTH, DEPTH = 7, 3, 5, 2, 8, 2
STEPS, LR, MOMENTUM, DECAY = 40, 0.1, 0.9, 0.01
KERNELS = [
    f"{op}_{direction}"
    for op in ("norm", "residual_norm", "residual_bias", "bias_gelu")
    for direction in ("forward", "backward")
]


def initial_weights():
    shapes = {"tokens": (VOCABULARY, WIDTH), "positions": (CONTEXT, WIDTH), "final": (WIDTH,)}
    for block in range(DEPTH):
        matrices = "query", "key", "value", "attended", "up", "down"
        vectors = "gain", "shift", "attended_bias", "gain2", "shift2", "up_bias", "down_bias"
        shapes |= {(block, name): (WIDTH, WIDTH) for name in matrices}
        shapes |= {(block, name): (WIDTH,) for name in vectors}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.4, shape) for name, shape in shapes.items()}


def batches():
    starts = np.random.default_rng(1).integers(VOCABULARY, size=(STEPS, BATCH, 1))
    return (starts + np.arange(CONTEXT + 1)) % VOCABULARY


def loss_of(w, windows, layers, engine, constant):
    """`layers` gives the fused ops, `engine` softmax, and `constant` wraps an array."""
    causal = constant(np.triu(np.full((CONTEXT, CONTEXT), -np.inf), 1))
    x = w["tokens"][windows[:, :-1]] + w["positions"]
    for i in range(DEPTH):
        normed = layers.layer_norm(x, WIDTH, w[i, "gain"], w[i, "shift"])
        attended = 0
        for columns in np.arange(WIDTH).reshape(HEADS, -1):
            query, key, value = (
                normed @ w[i, name][:, columns] for name in ("query", "key", "value")
            )
            scores = (query[:, :, None] * key[:, None]).sum(-1) / len(columns) ** 0.5
            mixed = engine.softmax(scores + causal, -1) @ value
            attended = attended + mixed @ w[i, "attended"][columns]
        normed, x = layers.residual_norm(
            attended, x, w[i, "attended_bias"], w[i, "gain2"], w[i, "shift2"]
        )
        hidden = layers.bias_gelu(normed @ w[i, "up"], w[i, "up_bias"])
        x = layers.residual_bias(hidden @ w[i, "down"], x, w[i, "down_bias"])
    normed = layers.rms_norm(x, WIDTH, w["final"], 1e-5, weight_offset=1.0)
    logits = (normed[:, :, None] * w["tokens"]).sum(-1)
    targets = constant(np.eye(VOCABULARY)[windows[:, 1:]])
    return -(engine.log_softmax(logits, -1) * targets).sum(-1).mean()


@pytest.fixture(scope="module")
def numpy_losses():
    weights = {name: Tensor(array) for name, array in initial_weights().items()}
    velocities, losses = dict.fromkeys(weights, 0), []
    for windows in batches():
        loss = loss_of(weights, windows, definitions, autograd, np.asarray)
        loss.backward()
        losses.append(float(loss))
        for name, weight in weights.items():
            velocities[name] = MOMENTUM * velocities[name] + weight.grad + DECAY * weight.data
            weight.data -= LR * velocities[name]
            weight.grad = None
    return losses


def test_numpy_and_fusezoo_train_to_the_same_losses(numpy_losses, backend):
    def constant(array):
        return torch.tensor(array, device=backend.device)

    weights = {name: constant(array).requires_grad_() for name, array in initial_weights().items()}
    optimizer = MergedMomentum(weights.values(), LR, MOMENTUM, weight_decay=DECAY)
    losses = []
    with backend.runs("merged_momentum", *KERNELS):
        for windows in batches():
            loss = loss_of(weights, windows, ops, torch, constant)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert numpy_losses[-1] < numpy_losses[0] / 2
    np.testing.assert_allclose(losses, numpy_losses, rtol=0, atol=1e-9)
