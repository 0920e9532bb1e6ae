"""Keeps a checkpoint's recomputation on the path that its forward pass took.

Non-reentrant checkpointing matches saved tensors by their order, and a kernel saves other tensors
than the layers it stands for. So a hook or a patch that comes or goes in between must not count.
"""

import weakref

from torch import nn
from torch.compiler import is_dynamo_compiling

from fusezoo.ops._core.private import checkpoint_frame

# For each live checkpoint, the questions that its forward pass answered with no.
_refusals: dict[int, set[tuple[int, str]]] = {}


def as_in_forward(answer: bool, module: nn.Module, question: str) -> bool:
    """`answer`, or in a recomputation, the answer that the forward pass had about `module`."""
    if is_dynamo_compiling() or (answer and not _refusals):
        return answer
    frame, recomputing = checkpoint_frame()
    if recomputing:
        return (id(module), question) not in _refusals.get(id(frame), ())
    if frame is not None and not answer:
        if id(frame) not in _refusals:
            _refusals[id(frame)] = set()
            weakref.finalize(frame, _refusals.pop, id(frame))
        _refusals[id(frame)].add((id(module), question))
    return answer
