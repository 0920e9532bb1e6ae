"""What a release was asked to compute, and what today's code is asked again."""

import torch

from fusezoo.ops._core.native import kernel_calls


def pattern(like):
    """Eighths from -1 to 1, which are the same in every dtype and on every machine."""
    return ((torch.arange(like.numel()) * 7 % 17 - 8) / 8).view(like.shape).to(like.dtype)


def take_steps(optimizer):
    for step in (1, 2):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = pattern(param).roll(step)
        optimizer.step()
        optimizer.zero_grad()


def results(model, inputs):
    """The output, and the gradient of each parameter."""
    model.zero_grad()
    dtype = next(model.parameters()).dtype
    output = model(inputs.to(dtype) if inputs.is_floating_point() else inputs)
    output = getattr(output, "logits", output)
    output.backward(pattern(output))
    named = {"output": output, **{name: p.grad for name, p in model.named_parameters()}}
    return {name: tensor.detach().to(torch.float64, copy=True) for name, tensor in named.items()}


def kernels_in_training(model, inputs):
    before = kernel_calls()
    results(model.train(), inputs)
    return {name for name, _ in kernel_calls() - before}


def leaves(config, prefix=""):
    """The dotted keys of a config."""
    for key, value in config.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
