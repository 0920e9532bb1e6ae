"""Determinants that are right at every rank and scale."""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.fx import Proxy

from fusezoo.ops._core.checks import check_choice, refuse_quantized
from fusezoo.ops._core.layouts import detour
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.private import is_exporting, is_intercepted, opaque_to_dynamo
from fusezoo.ops.det import derivatives, values
from fusezoo.ops.reference._precision import under_autocast

__all__ = ["det", "slogdet"]

SingularGrad = Literal["exact", "zero"]

_COMPUTE_DTYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
    torch.complex32: torch.complex64,
}


class SlogDetResult(NamedTuple):
    """`det = sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


def det(input: Tensor, *, singular_grad: SingularGrad = "exact") -> Tensor:
    """The determinant of each matrix: (..., n, n) -> (...), real or complex.

    The gradient is the cofactor matrix, at a singular matrix too. `singular_grad="zero"` gives
    zeros there instead, as torch.linalg.det and PaddlePaddle do. 16-bit input is computed in
    float32; the result has the input's dtype, except under autocast, where it stays float32.
    """
    if isinstance(input, Proxy):
        return detour(det, input, singular_grad=singular_grad)
    matrices = _checked("det", input)
    if singular_grad != "exact":
        check_choice("det", "singular_grad", singular_grad, get_args(SingularGrad))
        singular = slogdet(matrices.detach()).sign == 0
        matrices = torch.where(singular[..., None, None], matrices.detach(), matrices)
    result = _DET.run((matrices,)) if matrices.shape[-1] else matrices.sum((-2, -1)) + 1
    return result if result.dtype is input.dtype else round_like(result, input)


def slogdet(input: Tensor) -> SlogDetResult:
    """The sign and the log of the magnitude of each determinant: (..., n, n) -> (...), (...).

    A singular matrix gives (0, -inf), and a gradient of NaN unless the upstream gradient is 0.
    The sign of a complex determinant is its phase. Dtypes are as for det.
    """
    if isinstance(input, Proxy):
        return detour(slogdet, input)
    matrices = _checked("slogdet", input)
    if matrices.shape[-1]:
        sign, logabsdet = _SLOGDET.run((matrices,))
    else:
        sign, logabsdet = det(matrices), matrices.sum((-2, -1)).real
    if sign.dtype is input.dtype:
        return SlogDetResult(sign, logabsdet)
    return SlogDetResult(round_like(sign, input), round_like(logabsdet, input))


def round_like(result: Tensor, input: Tensor) -> Tensor:
    """Rounds a wider result to the precision of `input`, unless autocast wants its float32."""
    dtype = input.dtype
    if under_autocast(input):
        dtype = _COMPUTE_DTYPES[dtype]
    return result.to(dtype if result.is_complex() or not dtype.is_complex else dtype.to_real())


def _checked(op: str, input: Tensor) -> Tensor:
    """`input` in the dtype that it is computed in."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{op}: input must be a Tensor, got {type(input).__name__}")
    dtype = _COMPUTE_DTYPES.get(input.dtype)
    if dtype is None:
        refuse_quantized(op, "input", input)
        raise TypeError(
            f"{op}: input must be float16, bfloat16, float32, float64 or complex, got {input.dtype}"
        )
    if input.layout is not torch.strided or input.is_nested:
        raise TypeError(f"{op}: input must be a dense tensor, got a sparse or nested one")
    shape = input.shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(
            f"{op}: input must be square matrices of shape (..., n, n), got {tuple(shape)}"
        )
    return input if dtype is input.dtype else input.to(dtype)


def _reference(input: Tensor, log: bool) -> Any:
    if is_exporting():
        # An exported graph holds torch's own op, and float64 lends it the range it lacks. ONNX
        # Runtime has a determinant for float32 alone.
        least = torch.float32 if torch.onnx.is_in_onnx_export() else torch.float64
        wide = input.to(torch.promote_types(input.dtype, least))
        return torch.linalg.slogdet(wide) if log else torch.linalg.det(wide)
    # Dynamo ignores or refuses the jvp of a Function, so it must not look inside.
    return (opaque_to_dynamo(_by_rule) if torch.compiler.is_compiling() else _by_rule)(input, log)


def _by_rule(input: Tensor, log: bool) -> Any:
    rule: Any = derivatives.SlogDet if log else derivatives.Det
    return rule.apply(input)


def _det_forward(input: Tensor) -> Any:
    result, factors = values.det(input)
    return result, (input, *factors), ()


def _slogdet_forward(input: Tensor) -> Any:
    result, factors = values.slogdet(input)
    return result, (input, result[0], *factors), ()


def _slogdet_backward(d_sign: Tensor, d_log: Tensor, input: Tensor, sign: Tensor, *lu: Any) -> Any:
    weight = derivatives.slogdet_weight(sign, d_sign, d_log)
    return (values.gradient(input, weight, True, lu).conj(),)


# The values come on any device. In plain training they cost less than the rules, and keep the LU.
_DET = Op(
    "Det",
    lambda input: _reference(input, False),
    kernel=lambda input: values.det(input)[0],
    forward=_det_forward,
    backward=lambda grad, input, *lu: (values.gradient(input, grad.conj(), False, lu).conj(),),
    graph_backward=lambda grad, input, *_: (derivatives.det_gradient(input, grad),),
    accepts=lambda *_: not is_intercepted(),
)
_SLOGDET = Op(
    "SlogDet",
    lambda input: _reference(input, True),
    kernel=lambda input: values.slogdet(input)[0],
    forward=_slogdet_forward,
    backward=_slogdet_backward,
    graph_backward=lambda *arguments: (derivatives.slogdet_gradient(*arguments[:4]),),
    accepts=lambda *_: not is_intercepted(),
)
