"""Derivatives of det and slogdet to any order, in either mode and under vmap.

Each rule is written in terms of the Functions of this file, so the set is closed under
differentiation. `Cofactors` and `InverseTranspose` are holomorphic: a backward pass conjugates
what enters and what leaves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusezoo.ops._core.paths import needs_grad
from fusezoo.ops._core.private import forward_mode_on, is_intercepted
from fusezoo.ops.det import values


class _Rule(torch.autograd.Function):
    """A function of tensors that share their leading batch dimensions."""

    @classmethod
    def of(cls, *tensors: Tensor) -> Any:
        if is_intercepted() or needs_grad(*tensors):
            return cls.apply(*tensors)  # type: ignore[no-untyped-call]
        return cls.forward(*tensors)

    @classmethod
    def vmap(cls, info: Any, dims: Sequence[int | None], *tensors: Tensor) -> tuple[Any, int]:
        batched = (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, dims, strict=True)
        )
        return cls.of(*batched), 0

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Tensor], output: Any) -> None:
        _save(ctx, *inputs)


def _save(ctx: Any, *tensors: Tensor) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


@contextmanager
def _differentiable_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """The saved tensors of a jvp rule, in a scope that an enclosing jvp can differentiate.

    torch runs such a rule with forward mode off, which makes nested jacfwd silently zero.
    """
    with forward_mode_on():
        yield [forward_ad.unpack_dual(tensor, level=0).primal for tensor in ctx.saved_tensors]


def _contract(derivative: Tensor, direction: Tensor) -> Tensor:
    """The sum of the products. An entry that does not move adds nothing, even if infinite."""
    idle = (direction == 0) & ~derivative.isfinite()
    return (torch.where(idle, 0, derivative) * direction).sum((-2, -1))


def _moves(direction: Tensor) -> Tensor:
    return (direction != 0).any((-2, -1))


def _ones(input: Tensor) -> Tensor:
    return input.new_ones(input.shape[:-2])


class Det(_Rule):
    @staticmethod
    def forward(input: Tensor) -> Tensor:
        return values.det(input)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return det_gradient(ctx.saved_tensors[0], grad)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        with _differentiable_primals(ctx) as (input,):
            return _contract(Cofactors.of(input, _ones(input)), tangent)


def det_gradient(input: Tensor, grad: Tensor) -> Tensor:
    result: Tensor = Cofactors.of(input, grad.conj())
    return result.conj()


class Cofactors(_Rule):
    """weight * the cofactor matrix, differentiated once along each direction.

    This is a derivative of det, and so symmetric in the directions and its own free index.
    """

    @staticmethod
    def forward(input: Tensor, weight: Tensor, *directions: Tensor) -> Tensor:
        return values.cofactor_derivative(input, weight, directions)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
        ctx.set_materialize_grads(False)
        _save(ctx, *inputs)

    @staticmethod
    def _along(operands: Sequence[Tensor], index: int, change: Tensor) -> Tensor:
        """The derivative in one operand. The function is linear in all but the first."""
        before, after = (operands, ()) if index == 0 else (operands[:index], operands[index + 1 :])
        result: Tensor = Cofactors.of(*before, change, *after)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors

        def pull_back(index: int) -> Tensor | None:
            if grad is None or not ctx.needs_input_grad[index]:
                return None
            if index == 1:
                unweighted = Cofactors._along(operands, 1, _ones(operands[0]))
                return _contract(unweighted, grad.conj()).conj()
            return Cofactors._along(operands, index, grad.conj()).conj()

        return tuple(map(pull_back, range(len(operands))))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        with _differentiable_primals(ctx) as operands:
            first, *others = (
                Cofactors._along(operands, index, tangent)
                for index, tangent in enumerate(tangents)
                if tangent is not None
            )
            return sum(others, first)


class SlogDet(_Rule):
    @staticmethod
    def forward(input: Tensor) -> tuple[Tensor, Tensor]:
        return values.slogdet(input)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Tensor], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[0], output[0])

    @staticmethod
    def backward(ctx: Any, grad_sign: Tensor, grad_log: Tensor) -> Tensor:
        return slogdet_gradient(grad_sign, grad_log, *ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> tuple[Tensor, Tensor]:
        with _differentiable_primals(ctx) as (input, sign):
            # A singular matrix that stays put gives no NaN, here or in a higher derivative.
            weight = ((sign != 0) | _moves(tangent)).to(input.dtype)
            inverse = InverseTranspose.of(input, weight, sign != 0)
            change = _contract(inverse, tangent)
            if input.is_complex():
                return 1j * change.imag * sign, change.real.clone()
            return torch.zeros_like(sign), change


def slogdet_weight(sign: Tensor, grad_sign: Tensor, grad_log: Tensor) -> Tensor:
    """The factor of the transposed inverse in the conjugate of slogdet's gradient."""
    if not sign.is_complex():
        return grad_log
    return grad_log - 1j * (grad_sign * sign.conj()).imag


def slogdet_gradient(grad_sign: Tensor, grad_log: Tensor, input: Tensor, sign: Tensor) -> Tensor:
    result: Tensor = InverseTranspose.of(
        input, slogdet_weight(sign, grad_sign, grad_log), sign != 0
    )
    return result.conj()


class InverseTranspose(_Rule):
    """weight * the transposed inverse. Only a weight that is not 0 makes NaN of a singular one."""

    @staticmethod
    def forward(input: Tensor, weight: Tensor, regular: Tensor) -> Tensor:
        return values.gradient(input, weight, True)

    @staticmethod
    def _along(operands: Sequence[Tensor], direction: Tensor) -> tuple[Tensor, Tensor]:
        """The derivatives in the input, along `direction`, and in the weight."""
        input, weight, regular = operands
        wanted = regular | ((weight != 0) & _moves(direction))
        inverse = InverseTranspose.of(input, wanted.to(weight.dtype), regular)
        return values.sandwich(-weight[..., None, None] * inverse, direction, inverse), inverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        by_input, by_weight = InverseTranspose._along(ctx.saved_tensors, grad.conj())
        grad_weight = _contract(by_weight, grad.conj()).conj() if ctx.needs_input_grad[1] else None
        return by_input.conj(), grad_weight, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, weight_tangent: Tensor, _: Any) -> Tensor:
        with _differentiable_primals(ctx) as operands:
            by_input, by_weight = InverseTranspose._along(operands, tangent)
            return by_input + weight_tangent[..., None, None] * by_weight
