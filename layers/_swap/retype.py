"""Changes what a module computes by changing its class, and nothing else.

The module stays the same object with the same `__dict__`, so parameters, hooks, flags and every
reference to it carry over, and putting the class back is a complete undo.
"""

import functools
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

from torch import nn
from torch.nn.utils import parametrize

from fusezoo.layers._stock import refuse_script
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Fusion, Match, Method, Scope, TorchLayer, within
from fusezoo.layers.dropout import FusedDropout
from fusezoo.layers.layer_norm import FusedLayerNorm
from fusezoo.layers.rms_norm import FusedRMSNorm

FUSED_LAYERS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: FusedLayerNorm,
    nn.RMSNorm: FusedRMSNorm,
    nn.Dropout: FusedDropout,
}
_STOCK_LAYERS = {fused: stock for stock, fused in FUSED_LAYERS.items()}
_CLASSES: dict[tuple[type[nn.Module], tuple[Fusion, ...]], type[nn.Module]] = {}


@dataclass(frozen=True)
class Recipe:
    """Stands for a generated class, which has no importable name, in copies and pickles."""

    fusions: tuple[Fusion, ...]

    def __deepcopy__(self, memo: Any) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([fusion.stored() for fusion in self.fusions],)


class Swapped(nn.Module):
    """The first base of every generated class."""

    _fusezoo_stock: ClassVar[type[nn.Module]]
    _fusezoo_fusions: ClassVar[tuple[Fusion, ...]]
    _fusezoo_forward: ClassVar[Method]  # tells whether the generated class has been patched
    __prepare_scriptable__ = refuse_script

    def __repr__(self) -> str:
        # Only here: transformers' Trainer shifts labels by what `_get_name` calls the model.
        text: str = super().__repr__()
        is_fused = any(fusion.kind != "products" for fusion in self._fusezoo_fusions)
        return f"Fused{text}" if is_fused and text.startswith(type(self).__name__) else text

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_fusezoo_stock" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return restore, (self._fusezoo_stock, Recipe(self._fusezoo_fusions)), state


def restore(stock: type[nn.Module], recipe: Any) -> nn.Module:
    """An empty swapped module, for pickle and deepcopy to fill. Pickles name this function."""
    from fusezoo.layers._swap.pickles import stored_fusions  # which imports this file

    fusions = recipe.fusions if isinstance(recipe, Recipe) else stored_fusions(recipe)
    return object.__new__(fused_class(stock, fusions))


def fused_class(stock: type[nn.Module], fusions: tuple[Fusion, ...]) -> type[nn.Module]:
    """The one subclass of `stock` that runs `fusions`."""
    if not fusions:
        return stock
    if fusions == (TorchLayer(),) and stock in FUSED_LAYERS:
        return FUSED_LAYERS[stock]
    fusions = tuple(sorted(fusions, key=lambda fusion: (not fusion.is_body, fusion.kind)))
    if (stock, fusions) not in _CLASSES:
        _CLASSES[stock, fusions] = _generate(stock, fusions)
    return _CLASSES[stock, fusions]


def _generate(stock: type[nn.Module], fusions: tuple[Fusion, ...]) -> type[nn.Module]:
    # Only a torch layer's own subclasses gain its fused layer as a base: trainers choose weight
    # decay by `isinstance`, so no other class may turn into an nn.LayerNorm.
    layers = [fused for base, fused in FUSED_LAYERS.items() if base in stock.__mro__[1:]]
    members = {
        "__module__": stock.__module__,  # by which torch.fx knows the layers to keep whole
        "_fusezoo_stock": stock,
        "_fusezoo_fusions": fusions,
        **_methods(stock, fusions),
    }
    # The name is kept because initialisers, device maps and sharding policies match on it.
    try:
        cls: Any = type(stock.__name__, (Swapped, stock, *layers), members)
    except TypeError as error:
        raise UnsuitableError(f"its class cannot be subclassed: {error}") from error
    cls._fusezoo_forward = cls.forward
    return cls  # type: ignore[no-any-return]


def _methods(stock: type[nn.Module], fusions: tuple[Fusion, ...]) -> dict[str, Method]:
    def own(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return stock.forward(module, *args, **kwargs)  # as it is now, patched or not

    if fusions == (TorchLayer(),):
        return {}
    methods: dict[str, Any] = {"forward": own}
    for fusion in fusions:
        methods |= fusion.members(stock, methods["forward"])
    if scopes := [fusion for fusion in fusions if isinstance(fusion, Scope)]:
        methods |= {n: within(scopes, m) for n, m in methods.items() if n.endswith("forward")}
    # torch.compile limits the recompilations of a code object, so classes must not share one.
    shared = methods["forward"]
    forward = FunctionType(
        shared.__code__.replace(), shared.__globals__, closure=shared.__closure__
    )
    # Trainers and torch.fx read the signature.
    return methods | {"forward": functools.update_wrapper(forward, stock.forward, updated=())}


def class_of(module: nn.Module) -> type[nn.Module]:
    return parametrize.type_before_parametrizations(module)


def stock_of(module: nn.Module) -> type[nn.Module]:
    cls = class_of(module)
    return vars(cls).get("_fusezoo_stock") or _STOCK_LAYERS.get(cls, cls)


def fusions_of(module: Any) -> tuple[Fusion, ...]:
    if isinstance(module, Swapped):
        return module._fusezoo_fusions
    return (TorchLayer(),) if isinstance(module, tuple(_STOCK_LAYERS)) else ()


def has_body(module: nn.Module) -> bool:
    return any(fusion.is_body for fusion in fusions_of(module))


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):
        # torch keeps parametrized tensors as properties of a direct subclass, made per module,
        # and falls back on its only base when the last of them is removed.
        members = {name: value for name, value in vars(type(module)).items() if name != "forward"}
        cls = type(f"Parametrized{cls.__name__}", (cls,), members)
    module.__class__ = cls


def require_free(module: nn.Module) -> None:
    if "forward" in vars(module):
        raise UnsuitableError("its forward is replaced on the instance; swap before that")
    if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
        raise UnsuitableError("FSDP owns its class; swap before sharding")


@dataclass(frozen=True)
class Change:
    """One module's passage from the class that it had to one with more fusions."""

    module: nn.Module
    before: type[nn.Module]
    after: type[nn.Module]
    match: Match
    name: str = ""

    def apply(self) -> None:
        set_class(self.module, self.after)

    def revert(self) -> None:
        set_class(self.module, self.before)


def changes_for(module: nn.Module, match: Match) -> list[Change]:
    """Those that give `module` and its children the kinds of fusion that they still lack."""
    changes = []
    for name, part in match.children.items():
        changes += changes_for(module.get_submodule(name), part)
    present = fusions_of(module)
    if new := [f for f in match.fusions if all(f.kind != other.kind for other in present)]:
        require_free(module)
        after = fused_class(stock_of(module), (*present, *new))
        changes.append(Change(module, class_of(module), after, match))
    return changes
