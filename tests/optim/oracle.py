"""The momentum update written out in float64, and small things that optimizers' tests share."""

import functools
import io

import pytest
import torch

LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "transposed": lambda t: t.mT.contiguous().mT,
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
}


def exact_step(weight, grad, velocity, lr, momentum=0.9, nesterov=False, decay=0.0, rescale=1.0):
    """The new weight and velocity."""
    weight, grad, velocity = (t.detach().cpu().double() for t in (weight, grad, velocity))
    grad = grad * rescale + decay * weight
    velocity = momentum * velocity + grad
    return weight - lr * (grad + momentum * velocity if nesterov else velocity), velocity


def assert_rounded(actual, exact):
    """`actual` is `exact` rounded once, after a few operations on values near 1."""
    compute = torch.promote_types(actual.dtype, torch.float32)
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        exact,
        rtol=torch.finfo(actual.dtype).eps / 2,
        atol=8 * torch.finfo(compute).eps,
    )


def parameter(values, device="cpu", dtype=None, grad=None):
    param = torch.nn.Parameter(torch.as_tensor(values, dtype=dtype).detach().to(device, copy=True))
    if grad is not None:
        param.grad = torch.as_tensor(grad, dtype=param.dtype).to(device).expand_as(param).clone()
    return param


def twins(device, dtype=torch.float64):
    """Parameters, and float64 copies for torch's optimizer, which is then the definition."""
    params = [parameter(torch.randn(shape), device, dtype) for shape in [(3, 11), (0,), (), (70,)]]
    return params, [parameter(param.double()) for param in params]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def give_grads(*lists, scale=1.0):
    """The same random gradients for each list of parameters, exact in all their dtypes."""
    for params in zip(*lists, strict=True):
        grad = torch.randint(-64, 64, params[0].shape) / 64 * scale
        for param in params:
            param.grad = grad.to(param.device, param.dtype, copy=True)


@functools.cache
def lazy_device():
    """A real device other than the CPU, which fusezoo has no kernel for."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy")
