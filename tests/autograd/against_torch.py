"""Runs one function in the NumPy engine and in torch, and compares values and gradients."""

import numpy as np
import torch

from fusezoo.autograd import Tensor


def assert_matches_torch(ours, theirs, arrays, tolerance=1e-10):
    our_inputs = [Tensor(array) for array in arrays]
    their_inputs = [torch.tensor(np.array(array), requires_grad=True) for array in arrays]
    our_output, their_output = ours(*our_inputs), theirs(*their_inputs)
    out_grad = np.random.default_rng(0).normal(size=their_output.shape)
    our_output.backward(out_grad)
    their_output.backward(torch.tensor(out_grad))
    for tensor in their_inputs:
        if tensor.numel() == 0:  # torch 2.11's det leaves None here
            tensor.grad = torch.zeros_like(tensor)

    pairs = [(our_output, their_output.detach())]
    pairs += [(a.grad, b.grad) for a, b in zip(our_inputs, their_inputs, strict=True)]
    for actual, expected in pairs:
        if expected is None:
            assert actual is None
            continue
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), tolerance, tolerance)
