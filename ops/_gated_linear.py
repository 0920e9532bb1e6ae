"""A gate and the linear layer after it. Backward computes the gate's output again."""

from typing import Any

import torch
from torch import Tensor

from fusezoo.ops import _matmul
from fusezoo.ops._core.op import Op
from fusezoo.ops.dropout import _apply_mask, draw_mask
from fusezoo.ops.gates import gate_backward, gate_forward
from fusezoo.ops.reference import gates as reference
from fusezoo.ops.reference.dropout import keep_factors


def _reference(gate: Tensor, up: Tensor | None, *rest: Any) -> Tensor:
    weight, bias, mask, activation, p = rest
    hidden = reference.gated(gate, up, activation)
    if mask is not None:
        hidden = (hidden * keep_factors(mask, hidden, p)).to(hidden.dtype)
    return torch.nn.functional.linear(hidden.reshape(-1, hidden.shape[-1]), weight, bias)


def _dropped(tensor: Tensor, mask: Tensor | None, p: float) -> Any:
    return tensor if mask is None else _apply_mask(tensor, mask, p)


def _kernel(gate: Tensor, up: Tensor | None, *rest: Any) -> Tensor:
    weight, bias, mask, activation, p = rest
    hidden = _dropped(gate_forward(gate, up, activation), mask, p)
    return _matmul.product(hidden.view(-1, hidden.shape[-1]), weight.T, bias)


def _backward(grad: Tensor, gate: Tensor, up: Tensor | None, *rest: Any) -> Any:
    weight, bias, mask, activation, p = rest
    # An autocast around the backward pass may narrow a product.
    grad_hidden = _dropped(_matmul.product(grad, weight).to(gate.dtype), mask, p)
    grad_gate, grad_up, hidden = gate_backward(grad_hidden, gate, up, activation, True)
    del grad_hidden
    rows = _dropped(hidden, mask, p).view(-1, weight.shape[1])
    # In the weight's own layout, which spares autograd a copy.
    if weight.is_contiguous():
        grad_weight = _matmul.product(grad.T, rows)
    else:
        grad_weight = _matmul.product(rows.T, grad).T
    return grad_gate, grad_up, grad_weight, None if bias is None else grad.sum(0), None


_GATED_LINEAR = Op("GatedLinear", _reference, kernel=_kernel, backward=_backward)


def gated_linear(
    gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, activation: int, p: float
) -> Tensor:
    """`linear(dropout(activation(gate) * up, p), weight, bias)`, for plain tensors of one dtype.

    The dropout draws the mask that `ops.dropout` would. Without `up`, `gate` holds both halves.
    """
    mask = draw_mask(reference.halves(gate, up)[0].detach(), p) if p else None
    rows = _GATED_LINEAR.run((gate, up, weight, bias, mask), (activation, p))
    return rows.view(*gate.shape[:-1], weight.shape[0])
