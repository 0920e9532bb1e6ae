"""The one choice of matrix library, among those that torch carries."""

from fusezoo.ops._matmul import choice
from fusezoo.ops._matmul.choice import describe, may_pay, operand_dtype
from fusezoo.ops._matmul.layer import fastest_linear, linear, linear_if_faster, suits
from fusezoo.ops._matmul.products import even_slices, multiply_into, product

__all__ = [
    "choice",
    "describe",
    "even_slices",
    "fastest_linear",
    "linear",
    "linear_if_faster",
    "may_pay",
    "multiply_into",
    "operand_dtype",
    "product",
    "suits",
]
