"""Determinants that are right at every rank and scale."""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from fusezoo.ops import _det_derivatives as derivatives
from fusezoo.ops import _det_values as values
from fusezoo.ops._core.checks import check_choice
from fusezoo.ops._core.paths import apply, needs_grad
from fusezoo.ops._core.private import is_exporting, is_transformed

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
    matrices = _checked("det", input)
    if singular_grad != "exact":
        check_choice("det", "singular_grad", singular_grad, get_args(SingularGrad))
        singular = slogdet(matrices.detach()).sign == 0
        matrices = torch.where(singular[..., None, None], matrices.detach(), matrices)
    result = _evaluate(matrices, False)[0]
    return result if result.dtype is input.dtype else round_like(result, input)


def slogdet(input: Tensor) -> SlogDetResult:
    """The sign and the log of the magnitude of each determinant: (..., n, n) -> (...), (...).

    A singular matrix gives (0, -inf), and a gradient of NaN unless the upstream gradient is 0.
    The sign of a complex determinant is its phase. Dtypes are as for det.
    """
    sign, logabsdet = _evaluate(_checked("slogdet", input), True)
    if sign.dtype is input.dtype:
        return SlogDetResult(sign, logabsdet)
    return SlogDetResult(round_like(sign, input), round_like(logabsdet, input))


def round_like(result: Tensor, input: Tensor) -> Tensor:
    """Rounds a wider result to the precision of `input`, unless autocast wants its float32."""
    dtype = input.dtype
    if values.under_autocast(input):
        dtype = _COMPUTE_DTYPES[dtype]
    return result.to(dtype if result.is_complex() or not dtype.is_complex else dtype.to_real())


def _checked(op: str, input: Tensor) -> Tensor:
    """`input` in the dtype that it is computed in."""
    if not isinstance(input, Tensor):
        raise TypeError(f"{op}: input must be a Tensor, got {type(input).__name__}")
    dtype = _COMPUTE_DTYPES.get(input.dtype)
    if dtype is None:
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


def _evaluate(input: Tensor, log: bool) -> tuple[Tensor, ...]:
    """(det,), or with `log` (sign, logabsdet)."""
    if input.shape[-1] == 0:
        zero = input.sum((-2, -1))
        return (zero + 1, zero.real) if log else (zero + 1,)
    if is_exporting():
        # An exported graph holds torch's own op, and float64 lends it the range it lacks. ONNX
        # Runtime has a determinant for float32 alone.
        least = torch.float32 if torch.onnx.is_in_onnx_export() else torch.float64
        wide = input.to(torch.promote_types(input.dtype, least))
        return tuple(torch.linalg.slogdet(wide)) if log else (torch.linalg.det(wide),)
    result: Any
    if is_transformed():
        # Dynamo ignores or refuses the jvp of a Function, so it must not look inside.
        compiling = torch.compiler.is_compiling()
        result = (torch._dynamo.nonstrict_trace(_by_rule) if compiling else _by_rule)(input, log)
    elif needs_grad(input):
        result = apply(_SlogDet if log else _Det, input)
    else:
        result = (values.slogdet if log else values.det)(input)[0]
    return tuple(result) if log else (result,)


def _by_rule(input: Tensor, log: bool) -> Any:
    rule: Any = derivatives.SlogDet if log else derivatives.Det
    return rule.apply(input)


def _is_final_derivative() -> bool:
    return torch.compiler.is_compiling() or not (torch.is_grad_enabled() or is_transformed())


# These two serve plain training: they cost less than the general rules, and keep the LU factors.


class _Det(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        result, factors = values.det(input)
        ctx.save_for_backward(input, *factors)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        input, *factors = ctx.saved_tensors
        if _is_final_derivative():
            return values.gradient(input, grad.conj(), False, factors).conj()
        return derivatives.det_gradient(input, grad)


class _SlogDet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> tuple[Tensor, Tensor]:
        result, factors = values.slogdet(input)
        ctx.save_for_backward(input, result[0], *factors)
        return result

    @staticmethod
    def backward(ctx: Any, grad_sign: Tensor, grad_log: Tensor) -> Tensor:
        input, sign, *factors = ctx.saved_tensors
        weight = derivatives.slogdet_weight(sign, grad_sign, grad_log)
        if _is_final_derivative():
            return values.gradient(input, weight, True, factors).conj()
        return derivatives.slogdet_gradient(input, sign, weight)
