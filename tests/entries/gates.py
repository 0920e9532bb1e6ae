"""Gates and rotary positions."""

from functools import partial

import torch

from fusezoo import ops
from fusezoo.layers import GeGLU
from tests.entries.entry import ROW_SHAPES, Op, like_input

GATE = ("gate_forward", "gate_backward")
_GEGLU = GeGLU("tanh")


def _joint(shape):
    return like_input((*shape[:-1], 2 * shape[-1]))


def _geglu_of_halves(library, x):
    if library is ops:
        return _GEGLU.forward(x)
    half = x.shape[-1] // 2
    return library.geglu(x[..., :half], x[..., half:], "tanh")


def _table(turned, shape):
    """For a part of the features, and shared by the first dimension if there are three or more."""
    rows = shape[1:-1] if len(shape) > 2 else shape[:-1]
    return torch.rand(*rows, int(shape[-1] * turned) // 2) * 2 - 1


def _rotary(name, turned, **options):
    return Op(
        name,
        lambda f, *tensors: f.rotary(*tensors, **options),
        ("rotary",),
        constants=(partial(_table, turned),) * 2,
        shapes=(*ROW_SHAPES[:9], (2, 3, 5, 64), (2, 1, 3, 2, 2, 32), (2, 4099), (700, 48)),
    )


_gate = partial(Op, kernels=GATE, data=(like_input, like_input))

OPS = [
    _gate("swiglu", lambda f, gate, up: f.swiglu(gate, up)),
    _gate("geglu", lambda f, gate, up: f.geglu(gate, up)),
    _gate("geglu_of_halves", _geglu_of_halves, data=(_joint,)),
    _rotary("rotary", 1),
    _rotary("rotary_interleaved_part", 0.75, interleaved=True),
]
