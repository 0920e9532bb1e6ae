"""A whole training step round each op: forward, backward and update."""

import torch

from fusezoo import ops
from fusezoo.ops.det import det, slogdet
from fusezoo.optim import MergedMomentum


def _matrices(rows):
    return rows.flatten()[: rows.numel() // 25 * 25].view(-1, 5, 5)


def _table(parameter):
    return parameter.detach()[: len(parameter) // 2].sin()


def targets(rows):
    """They repeat after seven rows, one of which is ignored."""
    target = torch.arange(len(rows), device=rows.device) % 7
    return target.masked_fill(target == 3, -100)


def _layer_loss(rows, weight, bias):
    linear_weight = torch.outer(bias[:40], weight) / 16
    return ops.linear_cross_entropy(rows, linear_weight, targets(rows), linear_bias=bias[-40:])


# Each takes (rows, weight, bias). Attention has no CUDA kernel of ours.
ROW_FORWARDS = {
    "layer_norm": lambda x, w, b: ops.layer_norm(x, x.shape[-1], w, b),
    "rms_norm": lambda x, w, b: ops.rms_norm(x, x.shape[-1], w),
    "residual_bias": lambda x, w, b: ops.residual_bias(x, x, b, alpha=0.5),
    "residual_norm": lambda x, w, b: ops.residual_norm(x, x, b, w, b)[0],
    "bias_gelu": lambda x, w, b: ops.bias_gelu(x, b),
    "swiglu": lambda x, w, b: ops.swiglu(x, x.detach()),
    "geglu": lambda x, w, b: ops.geglu(x, x.detach()),
    "rotary": lambda x, w, b: ops.rotary(x, _table(w), _table(b)),
}
FORWARDS = ROW_FORWARDS | {
    "cross_entropy": lambda x, w, b: ops.cross_entropy(x, targets(x), reduction="none"),
    "linear_cross_entropy": _layer_loss,
    "det": lambda x, w, b: det(_matrices(x * w)),
    "slogdet": lambda x, w, b: slogdet(_matrices(x * w)).logabsdet,
}


class Step:
    """Two that are built alike, and fed alike, hold the same bits."""

    def __init__(self, name, device, dtype):
        self._forward = FORWARDS[name]
        self._generator = torch.Generator().manual_seed(0)
        # Ragged, and several blocks long, so that every kernel has partial results to combine.
        self.input = self._draw(67, 264).to(device, dtype).requires_grad_()
        self._params = [self._draw(264).to(device, dtype).requires_grad_() for _ in range(2)]
        self._optimizer = MergedMomentum(self._params, lr=0.01, max_grad_norm=1.0)

    def _draw(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def next_batch(self):
        return self._draw(*self.input.shape).to(self.input.device, self.input.dtype)

    def feed(self, batch):
        self.input.detach().copy_(batch)

    def run(self):
        self.input.grad = None
        self._optimizer.zero_grad()
        output = self._forward(self.input, *self._params)
        output.backward(output.detach().tanh())
        if all(param.grad is None for param in self._params):  # the op has no parameter
            self._params[0].grad = self.input.grad[0].clone()
        self._optimizer.step()
        return [output.detach(), self.input.grad, *(param.detach() for param in self._params)]


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert torch.equal(one.cpu(), other.cpu())
