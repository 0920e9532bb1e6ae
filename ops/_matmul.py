"""The one choice of matrix library.

torch sends float32 products to MKL, which on AMD processors with AVX-512 takes twice as long as the
oneDNN that torch also carries.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusezoo.ops._core import private
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.paths import use_kernel

# oneDNN generates code for each new shape. From these sizes up, even that first call breaks even.
_MIN_MULTIPLY_ADDS = 2**25
_MIN_ROWS = 32
_MIN_FEATURES = 64


def _is_faster_here() -> bool:
    return (
        hasattr(torch.cpu, "get_capabilities")
        and torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and private.onednn_linear is not None
    )


IS_FASTER = _is_faster_here()


def suits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `linear` should take these. `weight` is `(out, in)`."""
    if not IS_FASTER or torch.compiler.is_compiling() or not input.is_cpu or input.is_nested:
        return False
    outputs, inputs = weight.shape
    return (
        input.numel() * outputs >= _MIN_MULTIPLY_ADDS
        and input.numel() >= _MIN_ROWS * inputs
        and min(outputs, inputs) >= _MIN_FEATURES
        and input.shape[-1] == inputs
        and all(
            t.dtype == torch.float32 and t.is_cpu for t in (input, weight, bias) if t is not None
        )
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        # FLOP counters and selective checkpointing look for torch's own product.
        and private.dispatch_modes() == 0
        and use_kernel(input, weight, bias)
    )


def fastest_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = linear if suits(input, weight, bias) else torch.nn.functional.linear
    return product(input, weight, bias)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, accumulate: bool = False) -> None:
    """Writes or adds `left @ right` to `out`, which is float32 or float64. Outside autograd."""
    out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(accumulate))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    output = _LINEAR.run((rows, weight, bias))
    return output.view(*input.shape[:-1], -1)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`. The op has a slow path for weights that are dense in no order."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    assert private.onednn_linear is not None
    return private.onednn_linear(rows, weight, bias, "none", [], "")


def _forward(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    saved = rows if weight.requires_grad else None, weight if rows.requires_grad else None
    wants_bias = bias is not None and bias.requires_grad
    return _product(rows, weight, bias), saved, (not weight.is_contiguous(), wants_bias)


def _backward(
    is_last: bool,
    grad: Tensor,
    rows: Tensor | None,
    weight: Tensor | None,
    is_transposed: bool,
    wants_bias: bool,
) -> tuple[Tensor | None, ...]:
    uses_onednn = is_last and not torch.compiler.is_compiling()
    product = _product if uses_onednn else torch.nn.functional.linear
    grad_rows = None if weight is None else product(grad, weight.T)
    grad_weight = None
    if rows is not None:
        # In the weight's own layout, which spares autograd a copy.
        grad_weight = product(rows.T, grad.T).T if is_transposed else product(grad.T, rows.T)
    return grad_rows, grad_weight, grad.sum(0) if wants_bias else None


_LINEAR: Op[Tensor] = Op(
    "Linear",
    torch.nn.functional.linear,
    kernel=_product,
    forward=_forward,
    backward=partial(_backward, True),
    graph_backward=partial(_backward, False),
)
