"""Opens pickles of swapped models, from any release.

A pickle says only which kinds of fusion a module had. Once the module is filled, it is recognised
again, against the code that is installed now.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from fusezoo.layers._swap.attention import WITHOUT_DROPOUT, match_stored_attention
from fusezoo.layers._swap.blocks import match_block
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Fusion, Method, Rule, TorchLayer
from fusezoo.layers._swap.leaves import Leaf, match_leaf
from fusezoo.layers._swap.loss import Deferring
from fusezoo.layers._swap.products import match_products
from fusezoo.layers._swap.retype import changes_for, fused_class, set_class
from fusezoo.layers._swap.rotation import match_rotation

# Kinds that are not here come with their parent's match.
_RECOGNISERS = {
    "leaf": match_leaf,
    "rotation": match_rotation,
    "block": match_block,
    "attention": lambda module: match_stored_attention(module, drops=True),
    WITHOUT_DROPOUT: lambda module: match_stored_attention(module, drops=False),
    "products": match_products,
}
# Release 0.1.0 stored instances of these, and of `leaves.Norm` and `leaves.Gelu`.
_OLD_BLOCKS = {
    "sublayers": ("PostNorm", "Chain"),
    "gpt2": ("GPT2Block",),
    "encoder_layer": ("EncoderLayer",),
}


class _OldBlock:
    pass


def keep_old_names() -> None:
    for name, classes in _OLD_BLOCKS.items():
        module = ModuleType(f"{__package__}.{name}")
        vars(module).update(dict.fromkeys(classes, _OldBlock))
        sys.modules[module.__name__] = module


def stored_fusions(stored: Any) -> tuple[Fusion, ...]:
    """Takes a list of kinds and rules, or the one fusion of release 0.1.0."""
    if isinstance(stored, Leaf | _OldBlock):
        stored = ["leaf" if isinstance(stored, Leaf) else "block"]
    elif not isinstance(stored, list):
        stored = ["layer" if stored is None else stored]
    known: list[Fusion] = [Rule(item) for item in stored if not isinstance(item, str)]
    known += [TorchLayer()] * stored.count("layer")
    words = [item.split(" ") for item in stored if isinstance(item, str)]
    known += [Deferring(tuple(paths)) for kind, *paths in words if kind == Deferring.kind]
    kinds = tuple(kind for kind in _RECOGNISERS if kind in stored)
    return (*known, _Pending(tuple(known), kinds)) if kinds else tuple(known)


@dataclass(frozen=True)
class _Pending(Fusion):
    known: tuple[Fusion, ...]
    kinds: tuple[str, ...]

    kind = "pending"

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Method]:
        def fill(module: nn.Module, state: Any) -> None:
            set_state: Method = stock.__setstate__
            set_state(module, state)
            set_class(module, fused_class(stock, self.known))
            for kind in self.kinds:
                # In a pickle with cycles, a child may still be empty.
                with suppress(UnsuitableError):
                    match = _RECOGNISERS[kind](module)
                    for change in changes_for(module, match) if match else ():
                        change.apply()

        return {"__setstate__": fill}
