"""The gates of a gated MLP."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusezoo.ops._core.checks import check_choice, check_companion, check_float_tensor
from fusezoo.ops._core.layouts import detour, memory_order, needs_detour
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.private import is_exporting, ragged_dim
from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops.reference import gates as reference
from fusezoo.ops.reference.gates import GELU, GELU_TANH, SILU

# Without `up`, each row of `gate` holds the gate and then up, and the two share one gradient.
_ARGUMENTS = "Tensor gate, Tensor? up, int activation"


def _output_like(gate: Tensor, up: Tensor | None) -> Tensor:
    return gate.new_empty(reference.halves(gate, up)[0].shape)


gate_forward = define(f"gate_forward({_ARGUMENTS}) -> Tensor", lambda g, u, _: _output_like(g, u))
gate_backward = define(
    f"gate_backward(Tensor grad_output, {_ARGUMENTS}, bool wants_output)"
    " -> (Tensor, Tensor, Tensor)",
    lambda _dy, gate, up, _activation, wants_output: (
        dense_like(gate),
        dense_like(up),
        _output_like(gate, up) if wants_output else None,
    ),
)


def _stand_in(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    gate, up = reference.halves(gate, up)
    if activation == SILU:
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == GELU_TANH else "none") * up


_GATED = Op(
    "Gated",
    reference.gated,
    kernel=gate_forward,
    backward=lambda *arguments: gate_backward(*arguments, False)[:2],
    stand_in=_stand_in,
)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`.

    Args:
        gate, up: Of one shape, such as the halves of a joint projection, which are not copied.
            The output has their promoted dtype.
    """
    if needs_detour(gate, up):
        return _detour("swiglu", swiglu, gate, up)
    _check("swiglu", gate, up)
    return gated(gate, up, SILU)


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`.

    Args:
        gate, up: As for `swiglu`.
        approximate: "none" for the exact form, or "tanh".
    """
    if needs_detour(gate, up):
        return _detour("geglu", geglu, gate, up, approximate)
    _check("geglu", gate, up)
    return gated(gate, up, gelu_form("geglu", approximate))


def gelu_form(op: str, approximate: str) -> int:
    check_choice(op, "approximate", approximate, ("none", "tanh"))
    return GELU_TANH if approximate == "tanh" else GELU


def gated(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    """For tensors of one shape, on one device."""
    if gate.dtype is not up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    if not (gate.is_contiguous() or is_exporting()):
        order, dims = memory_order(gate), list(range(gate.dim()))
        if order != dims:
            permuted = gate.permute(order), up.permute(order)
            return _GATED.run(permuted, (activation,)).movedim(dims, order)
    return _GATED.run((gate, up), (activation,))


def gated_halves(joint: Tensor, activation: int) -> Tensor:
    """As `gated` on the halves of the last dimension, but their gradients need no joining."""
    if needs_detour(joint):
        return detour(gated_halves, joint, activation)
    if has_whole_halves(joint):
        return _GATED.run((joint, None), (activation,))
    return gated(*reference.halves(joint, None), activation)


def has_whole_halves(joint: Tensor) -> bool:
    """Whether the kernels can take both halves as one tensor: each starts on 16 bytes."""
    return joint.shape[-1] % 16 == 0 and joint.stride(-1) == 1


def _check(op: str, gate: Tensor, up: Tensor) -> None:
    check_float_tensor(op, "gate", gate)
    check_float_tensor(op, "up", up)
    if up.is_nested:
        raise TypeError(f"{op}: up is a nested tensor, and gate is not")
    check_companion(op, "up", up, gate.shape, gate.device)


def _detour(name: str, op: Any, gate: Any, up: Any, *settings: Any) -> Tensor:
    if not (isinstance(gate, Tensor) and isinstance(up, Tensor)):
        if isinstance(gate, Tensor) and gate.is_nested:
            check_float_tensor(name, "up", up)
        return detour(op, gate, up, *settings)  # type: ignore[no-any-return]
    if not up.is_nested or up.layout is not gate.layout:
        raise TypeError(f"{name}: gate is a nested tensor, so up must be one of the same layout")
    if gate.layout is not torch.jagged:
        if gate.size(0) != up.size(0):
            raise ValueError(f"{name}: up must hold {gate.size(0)} tensors, got {up.size(0)}")
        parts = [op(*pair, *settings) for pair in zip(gate.unbind(), up.unbind(), strict=True)]
        return torch.nested.as_nested_tensor(parts)
    if up.shape != gate.shape:
        raise ValueError(f"{name}: up must have shape {tuple(gate.shape)}, got {tuple(up.shape)}")
    jagged: Any = gate
    structure = jagged.offsets(), jagged.lengths(), ragged_dim(gate)
    return torch.nested.nested_tensor_from_jagged(
        op(gate.values(), up.values(), *settings), *structure
    )
