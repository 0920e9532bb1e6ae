"""Sends a module's plain linear layers to the chosen matrix library.

A linear layer keeps its exact class, for which quantizers and adapters test. So the module that
calls it is the one that changes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._redirect import Replacement
from fusezoo.layers._stock import refuse_script
from fusezoo.layers._swap.errors import UnsuitableError
from fusezoo.layers._swap.fusion import Match, Method, Scope
from fusezoo.layers._swap.retype import fused_class, fusions_of, require_free, stock_of
from fusezoo.ops import _matmul
from fusezoo.ops._core import native

# In eval mode these have a fast path, which any torch function mode closes.
_WITH_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def _addmm_if_faster(*args: Any, **kwargs: Any) -> Any:
    """As transformers' Conv1D calls it: a bias, rows, and an `(in, out)` weight."""
    if kwargs or len(args) != 3 or not (isinstance(args[2], Tensor) and args[2].dim() == 2):
        return NotImplemented
    bias, rows, weight = args
    is_matrix = isinstance(rows, Tensor) and rows.dim() == 2 and weight.layout == torch.strided
    return _matmul.linear_if_faster(rows, weight.T, bias) if is_matrix else NotImplemented


_REPLACEMENTS = (
    (nn.functional.linear, _matmul.linear_if_faster),
    (torch.addmm, _addmm_if_faster),
)


@dataclass(frozen=True)
class Products(Scope):
    weights: int  # of its largest linear layer
    is_transposed: bool  # they are stored `(in, out)`
    holds_fast_path: bool

    kind = "products"

    def members(self, stock: type[nn.Module], forward: Method) -> dict[str, Any]:
        """A module with no other fusion is still stock to `torch.jit.script`."""

        def scriptable(module: nn.Module) -> nn.Module:
            if fusions_of(module) != (self,):
                refuse_script(module)
            twin = object.__new__(stock)
            vars(twin).update(vars(module), _modules=dict(module._modules))  # which script rewrites
            return twin

        return {"__prepare_scriptable__": scriptable}

    def replacements(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Replacement, ...]:
        if torch.compiler.is_compiling() or "cpu" not in native.active:
            return ()
        for input in inputs:
            if isinstance(input, Tensor) and input.dim():
                if input.is_nested or not input.is_cpu:
                    return ()
                break
        else:  # such as a batch in a dict
            return self._for(module, None, 2**16)
        if input.is_floating_point():
            return self._for(module, input.dtype, input.numel() // max(input.shape[-1], 1))
        return self._for(module, None, input.numel())  # tokens

    def _for(
        self, module: nn.Module, dtype: torch.dtype | None, rows: int
    ) -> tuple[Replacement, ...]:
        if dtype is None:
            weight = next(module.parameters(), None)
            if weight is None or not weight.is_cpu:
                return ()
            dtype = weight.dtype
        if not _matmul.may_pay(dtype, rows, self.weights, self.is_transposed):
            return ()
        if self.holds_fast_path and any(
            isinstance(inner, _WITH_FAST_PATH) and not inner.training for inner in module.modules()
        ):
            return ()
        return _REPLACEMENTS


def match_products(module: nn.Module) -> Match | None:
    if _weights(module) or not _has_forward(module):
        return None
    layers = list(linear_layers(module))
    weights = max(map(_weights, layers), default=0)
    if weights < _matmul.choice.MIN_FEATURES**2:
        return None
    fusion = Products(
        weights,
        is_transposed=any(hasattr(inner, "nf") for layer in layers for inner in layer.modules()),
        holds_fast_path=any(isinstance(inner, _WITH_FAST_PATH) for inner in module.modules()),
    )
    try:
        require_free(module)
        fused_class(stock_of(module), (fusion,))
    except UnsuitableError:
        return None
    return Match((fusion,), "linear layers")


def is_products(match: Match) -> bool:
    """Such a change has no row in the report: `describe_products` sums them up."""
    return all(isinstance(fusion, Products) for fusion in match.fusions)


def describe_products(model: nn.Module) -> Iterator[str]:
    """Names the library of the linear layers that are on the CPU now, for each of their dtypes."""
    owners = [m for m in model.modules() if any(isinstance(f, Products) for f in fusions_of(m))]
    layers = {layer for owner in owners for layer in linear_layers(owner)}
    weights = [next(layer.parameters(), None) for layer in layers]
    counts = Counter(
        w.dtype for w in weights if w is not None and w.is_cpu and w.is_floating_point()
    )
    for dtype, count in sorted(counts.items(), key=str):
        name = str(dtype).removeprefix("torch.")
        yield f"Large products of {count} {name} linear layers run on {_matmul.describe(dtype)}."


def linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Those that `module` calls itself: its children, also through lists and dicts."""
    for child in module.children():
        if _weights(child):
            yield child
        elif not _has_forward(child):
            yield from linear_layers(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _weights(module: nn.Module) -> int:
    """The size of a linear layer, or of an adapter around one. 0 for any other module."""
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int) and hasattr(module, "weight"):
            return inputs * outputs
    return 0
