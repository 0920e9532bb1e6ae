"""A bias and GELU in one pass."""

from torch import Tensor
from torch.nn.functional import gelu

from fusezoo.ops._core.checks import check_choice, check_companion, check_float_tensor, row_shape
from fusezoo.ops._core.layouts import detour, needs_detour
from fusezoo.ops._core.op import Op
from fusezoo.ops._core.schemas import define, dense_like
from fusezoo.ops.reference import bias_gelu as reference

_OP, _FORMS = "bias_gelu", ("none", "tanh")
_ARGUMENTS = "Tensor input, Tensor? bias, bool tanh_form"


def _stand_in(input: Tensor, bias: Tensor | None, tanh_form: bool) -> Tensor:
    biased = input if bias is None else input + bias.to(input.dtype)
    return gelu(biased, approximate="tanh" if tanh_form else "none")


_BIAS_GELU = Op(
    "BiasGelu",
    reference.bias_gelu,
    kernel=define(f"bias_gelu_forward({_ARGUMENTS}) -> Tensor", lambda x, *_: dense_like(x)),
    backward=define(
        f"bias_gelu_backward(Tensor grad_output, {_ARGUMENTS}) -> (Tensor, Tensor)",
        lambda _dy, x, bias, _form: (dense_like(x), dense_like(bias)),
    ),
    stand_in=_stand_in,
    elementwise=True,
)


def bias_gelu(input: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    """`gelu(input + bias)`.

    Args:
        input: `(..., width)`. The output has its shape and dtype.
        bias: `(width,)`, of any float dtype.
        approximate: "none" for the exact form, or "tanh".
    """
    if needs_detour(input, bias):
        return detour(bias_gelu, input, bias, approximate)
    check_float_tensor(_OP, "input", input)
    if approximate not in _FORMS:
        check_choice(_OP, "approximate", approximate, _FORMS)
    if bias is not None:
        check_companion(_OP, "bias", bias, row_shape(_OP, input.shape), input.device)
    return _BIAS_GELU.run((input, bias), (approximate == "tanh",))
