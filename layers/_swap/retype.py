"""Changes what a module computes by changing its class, and nothing else.

The module stays the same object with the same `__dict__`, so parameters, hooks, flags and every
reference to it carry over, and putting the class back is a complete undo.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

from torch import nn
from torch.nn.utils import parametrize

from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.layer_norm import FusedLayerNorm
from fusezoo.layers.rms_norm import FusedRMSNorm

# Called in place of `module.forward(...)` as `fusion(module, ...)`. It returns NotImplemented to
# leave a call to the stock forward.
Fusion = Callable[..., Any]

FUSED_LAYERS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: FusedLayerNorm,
    nn.RMSNorm: FusedRMSNorm,
    nn.Dropout: FusedDropout,
}
_CLASSES: dict[tuple[type[nn.Module], Fusion | None], type[nn.Module]] = {}


@dataclass(frozen=True)
class Match:
    """What a module becomes. With no fusion, it takes the forward of its fused torch layer."""

    fusion: Fusion | None
    description: str
    # Paths, from the module, of the modules whose work its kernels take over.
    absorbed: tuple[str, ...] = ()


class Swapped(nn.Module):
    """The first base of every generated class."""

    _fusezoo_stock: ClassVar[type[nn.Module]]
    _fusezoo_fusion: ClassVar[Fusion | None]

    def _get_name(self) -> str:
        return f"Fused{self._fusezoo_stock.__name__}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_fusezoo_stock" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        # A generated class has no importable name, so a pickle holds the recipe for it.
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return restore, (self._fusezoo_stock, self._fusezoo_fusion), state


def _forward(self: Swapped, *args: Any, **kwargs: Any) -> Any:
    output = self._fusezoo_fusion(self, *args, **kwargs)  # type: ignore[misc]
    if output is NotImplemented:
        return self._fusezoo_stock.forward(self, *args, **kwargs)
    return output


def _own_forward(stock: type[nn.Module]) -> Callable[..., Any]:
    # torch.compile limits the recompilations of a code object, so classes must not share one.
    forward = FunctionType(_forward.__code__.replace(), globals(), "forward")
    vars(forward)["__signature__"] = inspect.signature(stock.forward)  # trainers read it
    return forward


def fused_class(stock: type[nn.Module], fusion: Fusion | None) -> type[nn.Module]:
    """The one subclass of `stock` that runs `fusion`."""
    if (stock, fusion) not in _CLASSES:
        _CLASSES[stock, fusion] = _generate(stock, fusion)
    return _CLASSES[stock, fusion]


def _generate(stock: type[nn.Module], fusion: Fusion | None) -> type[nn.Module]:
    if fusion is None and stock in FUSED_LAYERS:
        return FUSED_LAYERS[stock]
    # Only a torch layer's own subclasses gain its fused layer as a base: trainers choose weight
    # decay by `isinstance`, so no other class may turn into an nn.LayerNorm.
    layers = [fused for base, fused in FUSED_LAYERS.items() if base in stock.__mro__[1:]]
    members = {
        "__module__": __name__,
        "_fusezoo_stock": stock,
        "_fusezoo_fusion": None if fusion is None else staticmethod(fusion),
    }
    if fusion is not None:
        members["forward"] = _own_forward(stock)
    # The name is kept because initialisers, device maps and sharding policies match on it.
    try:
        return type(stock.__name__, (Swapped, stock, *layers), members)
    except TypeError as error:
        raise UnsuitableError(f"its class cannot be subclassed: {error}") from error


def restore(stock: type[nn.Module], fusion: Fusion | None) -> nn.Module:
    """An empty swapped module, for pickle and deepcopy to fill."""
    return object.__new__(fused_class(stock, fusion))


def class_of(module: nn.Module) -> type[nn.Module]:
    return parametrize.type_before_parametrizations(module)


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):
        # torch keeps parametrized tensors as properties of a direct subclass, made per module,
        # and falls back on its only base when the last of them is removed.
        members = {name: value for name, value in vars(type(module)).items() if name != "forward"}
        cls = type(f"Parametrized{cls.__name__}", (cls,), members)
    module.__class__ = cls


def is_fused(module: nn.Module) -> bool:
    return isinstance(module, (Swapped, *FUSED_LAYERS.values()))


@dataclass(frozen=True)
class Change:
    """One module's passage from its stock class to its fused one."""

    name: str
    module: nn.Module
    stock: type[nn.Module]
    fused: type[nn.Module]
    match: Match

    def apply(self) -> None:
        set_class(self.module, self.fused)

    def revert(self) -> None:
        set_class(self.module, self.stock)
