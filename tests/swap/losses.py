"""A tiny language model, and the things that people do with its logits."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fusezoo import ops
from fusezoo.layers import swap
from fusezoo.layers._swap.loss import values
from tests.swap.models import (
    assert_same_results,
    kernels_run,
)

V = 23
TOKENS = torch.arange(12).view(2, 6) * 5 % V


class Tiny(nn.Module):
    """`finish(logits, targets)` is what it returns."""

    def __init__(self, finish=lambda logits, _: logits):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(V, 8), nn.Linear(8, 8), nn.Linear(8, V)
        self.finish = finish

    def forward(self, tokens, targets=None):
        return self.finish(self.head(self.mix(self.embed(tokens)).tanh()), targets)


def flat_loss(logits, targets):
    return functional.cross_entropy(logits.reshape(-1, V), targets.reshape(-1))


def both(logits, targets):
    return flat_loss(logits, targets), logits


def tiny_twins(*finish):
    stock = Tiny(*finish).double()
    swapped = copy.deepcopy(stock)
    swap(swapped, loss=True)
    return stock, swapped


def outcome(model, loss):
    model.zero_grad()
    loss.backward(torch.linspace(0.5, 1.5, loss.numel()).view(loss.shape).to(loss))
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: t.detach().double() for name, t in {"loss": loss, **grads}.items()}


@contextmanager
def fused(times=1):
    """So many fused losses run inside, and the logits are never computed."""
    with pytest.MonkeyPatch.context() as patch, kernels_run() as kernels:
        patch.setattr(values, "fastest_linear", None)
        yield
    assert kernels.get("cross_entropy_both", kernels.get("cross_entropy")) == times


def agree(stock, swapped, step, tolerance=1e-11):
    expected = outcome(stock, step(stock))
    assert_same_results(outcome(swapped, step(swapped)), expected, tolerance)


MASK = TOKENS % 3 > 0
FUSED = {
    "view": lambda x, t: functional.cross_entropy(x.view(-1, x.size(-1)), t.view(-1)),
    "shifted": lambda x, t: flat_loss(x[..., :-1, :].contiguous(), t[:, 1:]),
    "transposed": lambda x, t: nn.CrossEntropyLoss(reduction="none")(x.transpose(1, 2), t),
    "permuted": lambda x, t: functional.cross_entropy(x.permute(1, 2, 0) * 2, t.T),
    "masked": lambda x, t: functional.cross_entropy(x[MASK], t[MASK], label_smoothing=0.1),
    "one token": lambda x, t: functional.cross_entropy(x[1][2, ...], t[1, 2]),
    "last": lambda x, t: functional.cross_entropy(x[:, -1], t[:, -1], ignore_index=2),
    "scaled": lambda x, t: flat_loss(-0.5 * x.flatten(0, 1) / 3, t),
    "capped": lambda x, t: flat_loss(torch.tanh(x / 0.7) * 0.7, t),
    "capped unevenly": lambda x, t: flat_loss((x * 2).tanh() * -3, t),
    "weighted": lambda x, t: functional.cross_entropy(
        x.flatten(0, 1), t.flatten(), torch.arange(V).to(x.dtype), reduction="sum"
    ),
    "our own op": lambda x, t: ops.cross_entropy(x.flatten(0, 1), t.flatten(), softcap=0.5),
}


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, how: how(x))
    backward = staticmethod(lambda ctx, grad: (-2 * grad, None))


def written_after_a_view_and_a_copy(x, t):
    view, scaled = x.view(-1, V), x * 2
    x[..., 3] = -4.0
    return flat_loss(view, t) + flat_loss(scaled, t)


def scaled_in_place(x, t):
    view = x.view(-1, V)
    x *= 3.0
    x /= 0.7
    x -= torch.arange(V)
    x %= 5.0
    return flat_loss(view, t)


def clipped_in_place(x, t):
    torch.relu_(x)
    return flat_loss(x, t)


def index_changed(x, t):
    index = torch.tensor([0, 1])
    picked = x[index]
    index.zero_()
    return picked.detach() * x


def hooked(x, t):
    x.register_hook(lambda grad: grad * 3)
    return flat_loss(x, t)


def read_without_grad_first(x, t):
    with torch.no_grad():
        part = x[:, 1:].clone()
    with torch.inference_mode():
        x.argmax(-1)
    return flat_loss(x, t) + flat_loss(part, t[:, 1:])


COMPUTED = {
    "z-loss": lambda x, t: flat_loss(x, t) + x.logsumexp(-1).square().mean(),
    "log_softmax": lambda x, t: x.log_softmax(-1).gather(-1, t[..., None]),
    "some classes": lambda x, t: functional.cross_entropy(x[0, :, :9], t[0] % 9),
    "one class": lambda x, t: x[..., 2] + x[0, 1, 2, ...] + x[:, :, None, 0][..., 0],
    "classes mixed up": lambda x, t: functional.cross_entropy(x.view(-1, 6), t.new_ones(2 * V)),
    "tokens as classes": lambda x, t: functional.cross_entropy(x, t.new_ones(2, V)),
    "narrowed": lambda x, t: flat_loss(x.float().double(), t),
    "capped twice": lambda x, t: flat_loss(x.tanh().tanh(), t),
    "by a tensor": lambda x, t: flat_loss(x * x.mean(), t),
    "rounded": lambda x, t: flat_loss(x.div(0.1, rounding_mode="floor") + x, t),
    "soft targets": lambda x, t: functional.cross_entropy(x[0], x[1].softmax(-1)),
    "in a list": lambda x, t: torch.cat([x, x * 2], dim=1),
    "in place": lambda x, t: flat_loss(x.mul_(3), t),
    "written": written_after_a_view_and_a_copy,
    "scaled in place": scaled_in_place,
    "clipped in place": clipped_in_place,
    "row by row": lambda x, t: sum(map(functional.cross_entropy, x, t)),
    "our op by row": lambda x, t: sum(map(ops.cross_entropy, x, t)),
    "index changed": index_changed,
    "hooked": hooked,
    "no_grad": read_without_grad_first,
    "function": lambda x, t: flat_loss(Reversed.apply(x * 2, torch.neg), t),
    "function that clones": lambda x, t: flat_loss(Reversed.apply(x, torch.Tensor.clone), t),
    "function that passes": lambda x, t: flat_loss(Reversed.apply(x, lambda x: x), t),
    "script": lambda x, t: torch.jit.trace(torch.sin, torch.ones(1))(x),
    "checkpointed": lambda x, t: checkpoint(torch.sin, x, use_reentrant=False),
    "reentrant": lambda x, t: checkpoint(flat_loss, x, t, use_reentrant=True),
}
