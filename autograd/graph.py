"""The computation graph: ops, the values they make, and the order in which to visit them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
V = TypeVar("V", bound="Value")

_recording = ContextVar("recording", default=True)


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    token = _recording.set(enabled)
    try:
        yield
    finally:
        _recording.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """Within this block or decorated function, this thread's ops record no graph."""
    with recording(False):
        yield


class Op(ABC):
    """A function of arrays together with its derivative."""

    @abstractmethod
    def compute(self, *args: Any, **kwargs: Any) -> ArrayLike:
        """The result, from one read-only array for each input."""

    @abstractmethod
    def gradient(self, out_grad: Any, node: Any) -> Any:
        """The gradient of each of `node.inputs`, given that of the result `node`.

        Return a Tensor, or a tuple with a Tensor or None for each input. A gradient may have the
        shape that its input was broadcast to, and any dtype: backward sums and casts it.
        """


class Value:
    """A node of the graph: an array, and the op and inputs that made it (none for a leaf).

    The array is never written to, only replaced, so values can share memory safely.
    """

    def __init__(self, array: Array, requires_grad: bool) -> None:
        self.op: Op | None = None
        self.inputs: tuple[Any, ...] = ()
        self.requires_grad = requires_grad
        self._array = _read_only(array)
        self._version = 0
        self._recorded_versions = [0]

    @classmethod
    def _wrap(cls: type[V], array: ArrayLike) -> V:
        """A constant around an array that nobody else writes to."""
        value = cls.__new__(cls)
        Value.__init__(value, np.asarray(array), requires_grad=False)
        return value

    @classmethod
    def _from_op(cls: type[V], op: Op, inputs: tuple[V, ...]) -> V:
        value = cls._wrap(op.compute(*(operand._array for operand in inputs)))
        if _recording.get() and any(operand.requires_grad for operand in inputs):
            value.op, value.inputs, value.requires_grad = op, inputs, True
            value._recorded_versions = value._versions()
        return value

    def _replace_array(self, array: Array) -> None:
        self._array = _read_only(array)
        self._version += 1

    def _versions(self) -> list[int]:
        return [value._version for value in (self, *self.inputs)]

    def _check_unchanged(self) -> None:
        if self._versions() != self._recorded_versions:
            raise RuntimeError(
                f"backward: the data of an input or the result of {type(self.op).__name__} was "
                "set after the forward pass; run the forward pass again"
            )


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def find_topo_sort(node_list: Iterable[V]) -> list[V]:
    """These nodes and all that they depend on, each once and after its inputs."""
    order: list[V] = []
    seen: set[V] = set()
    # An explicit stack, because a long chain of ops would overflow Python's.
    stack = [(node, False) for node in reversed(list(node_list))]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return order
