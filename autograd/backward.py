"""Backpropagation."""

from __future__ import annotations

import numpy as np

from fusezoo.autograd import elementwise
from fusezoo.autograd.graph import find_topo_sort, recording
from fusezoo.autograd.tensor import Operand, Tensor, as_tensors


def compute_gradient_of_variables(
    output_tensor: Tensor, out_grad: Operand | None = None, *, create_graph: bool = False
) -> None:
    """Adds its gradient to `.grad` of each tensor that `output_tensor` depends on."""
    if not output_tensor.requires_grad:
        raise RuntimeError(
            "backward: this tensor depends on nothing that requires a gradient. It is a constant, "
            "was made under no_grad, or is a gradient taken without create_graph=True"
        )
    (seed,) = as_tensors(np.ones(output_tensor.shape) if out_grad is None else out_grad)
    if seed.shape != output_tensor.shape:
        raise ValueError(
            f"backward: out_grad has shape {seed.shape}, expected {output_tensor.shape}"
        )
    with recording(create_graph):
        # No `.grad` changes until all are known, so an error leaves them as they were.
        for node, gradient in backpropagate(output_tensor, seed).items():
            total = gradient if node.grad is None else node.grad + gradient
            # An op may hand one gradient to several inputs; the cast gives each its own Tensor.
            node.grad = elementwise.Cast(node.dtype)(total)


def backpropagate(output: Tensor, seed: Tensor) -> dict[Tensor, Tensor]:
    """The gradient of `(output * seed).sum()` for each node that requires one."""
    gradients = {output: _fit(seed, output)}
    for node in reversed(find_topo_sort([output])):
        if node.op is None or node not in gradients:
            continue
        node._check_unchanged()
        for operand, gradient in _apply_rule(node, gradients[node]):
            earlier = gradients.get(operand)
            gradients[operand] = gradient if earlier is None else earlier + gradient
    return gradients


def _apply_rule(node: Tensor, out_grad: Tensor) -> list[tuple[Tensor, Tensor]]:
    assert node.op is not None
    rule = f"{type(node.op).__name__}.gradient"
    result = node.op.gradient(out_grad, node)
    gradients = result if isinstance(result, tuple | list) else (result,)
    if len(gradients) != len(node.inputs):
        raise ValueError(f"{rule} gave {len(gradients)} gradients for {len(node.inputs)} inputs")
    pairs = []
    for operand, gradient in zip(node.inputs, gradients, strict=True):
        if gradient is None or not operand.requires_grad:
            continue
        if not isinstance(gradient, Tensor):
            raise TypeError(f"{rule} gave a {type(gradient).__name__}, expected a Tensor")
        if not _broadcasts(operand.shape, to=gradient.shape):
            raise ValueError(f"{rule} gave shape {gradient.shape} for an input of {operand.shape}")
        pairs.append((operand, _fit(gradient, operand)))
    return pairs


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    trailing = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, target) for size, target in trailing)


def _fit(gradient: Tensor, operand: Tensor) -> Tensor:
    """Undoes broadcasting and type promotion, here once rather than in every op."""
    if gradient.shape != operand.shape:
        padded = (1,) * (gradient.ndim - operand.ndim) + operand.shape
        stretched = [axis for axis, size in enumerate(padded) if size == 1]
        gradient = gradient.sum(stretched).reshape(operand.shape)
    if gradient.dtype != operand.dtype:
        gradient = elementwise.Cast(operand.dtype)(gradient)
    return gradient
