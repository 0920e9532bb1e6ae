"""The scope that catches a module's attention."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, cast

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from fusezoo.layers._redirect import Replacement
from fusezoo.layers._swap.fusion import Scope
from fusezoo.ops import attention
from fusezoo.ops._core import native, private
from fusezoo.ops._core.paths import is_plain, needs_grad, use_kernel
from fusezoo.ops._matmul import fastest_linear
from fusezoo.ops.attention.paths import torch_is_faster

WITHOUT_DROPOUT = "attention without dropout"
_TORCHS = functional.scaled_dot_product_attention
_torch_drops = False


class Caller(enum.Enum):
    TRANSFORMERS = enum.auto()  # whose inputs have the batch first
    MULTIHEAD = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Attention(Scope):
    """On the attention itself, so that its masks do not depend on its parent's path."""

    caller: Caller
    drops: bool  # or else a call with dropout stays torch's

    kind = "attention"

    def replacements(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Replacement, ...]:
        """With dropout, nothing here may differ between a forward pass and its recomputation."""
        for input in inputs:
            if isinstance(input, Tensor):
                if not self._pays(module, input):
                    return ()
                break
        return _ALWAYS if self.drops and not _torch_drops else _UNLESS_DROPPING

    def _pays(self, module: Any, input: Tensor) -> bool:
        if input.is_nested:
            return False
        if self.caller is Caller.MULTIHEAD:
            # Inference has a single op of torch's, which a mode would turn off.
            is_training = module.training or needs_grad(input, module.out_proj.weight)
            return is_training and _is_ours(input)
        # Decoding one token, a mode costs more than the kernel saves.
        may_decode = self.caller is Caller.TRANSFORMERS or not module.training
        return not (may_decode and input.dim() > 2 and input.shape[-2] == 1) and _is_ours(input)

    def stored(self) -> str:
        return self.kind if self.drops else WITHOUT_DROPOUT


@contextmanager
def torchs_dropout() -> Iterator[None]:
    """For a while, attention with dropout stays torch's in every swapped module."""
    global _torch_drops
    before, _torch_drops = _torch_drops, True
    try:
        yield
    finally:
        _torch_drops = before


def _is_ours(input: Tensor) -> bool:
    if not input.is_cpu:
        return False
    return not private.is_intercepted() if native.forced_reference else use_kernel(input)


def _catcher(drops: bool) -> Callable[..., Any]:
    def caught(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        tensors = query, key, value, attn_mask
        if not (all(map(is_plain, tensors)) and _is_ours(query)) or query.is_nested:
            return NotImplemented
        if dropout_p:
            if not drops:
                return NotImplemented
        elif not needs_grad(attn_mask) and torch_is_faster(query, key, value, is_causal):
            return NotImplemented
        return attention(query, key, value, attn_mask, dropout_p, is_causal, **options)

    return caught


def _multihead(caught: Callable[..., Any]) -> Callable[..., Any]:
    """No mode sees inside torch's function, so copies of it run with globals of their own."""

    def attend(*args: Any) -> Any:
        output = caught(*args)
        return _TORCHS(*args) if output is NotImplemented else output

    names = {
        **vars(functional),
        "scaled_dot_product_attention": attend,
        "linear": fastest_linear,
        "has_torch_function": lambda _: False,
    }
    del names["__name__"]  # or Dynamo would read the globals of the module of that name
    for name in ("_in_projection", "_in_projection_packed", "multi_head_attention_forward"):
        if isinstance(own := names.get(name), FunctionType):
            names[name] = FunctionType(own.__code__.replace(), names, name, own.__defaults__)
    copy = names["multi_head_attention_forward"]

    def multihead(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, (Tensor, Proxy)) and not is_plain(cast(Tensor, value)):
                return NotImplemented
        return copy(*args, **kwargs)

    return multihead


def _replacements(drops: bool) -> tuple[Replacement, ...]:
    caught = _catcher(drops)
    return (_TORCHS, caught), (functional.multi_head_attention_forward, _multihead(caught))


_ALWAYS, _UNLESS_DROPPING = _replacements(True), _replacements(False)
