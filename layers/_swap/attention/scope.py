"""The scope that catches a module's attention."""

import enum
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from fusezoo.layers._redirect import Replacement, redirected
from fusezoo.layers._swap.fusion import Scope
from fusezoo.ops import attention
from fusezoo.ops._core import native, private
from fusezoo.ops._core.paths import is_plain, needs_grad, use_kernel
from fusezoo.ops._matmul import fastest_linear
from fusezoo.ops.attention.paths import torch_is_faster

WITHOUT_DROPOUT = "attention without dropout"
_TORCHS = functional.scaled_dot_product_attention
# By item size: from how many cached tokens times features the kernel saves more than a mode costs.
_LONG_CACHE = {2: 2**18, 4: 2**23, 8: 2**23}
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

    def for_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Replacement, ...]:
        return self.replacements(module, (*args, *kwargs.values()))

    def replacements(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Replacement, ...]:
        """With dropout, nothing here may differ between a forward pass and its recomputation."""
        for input in inputs:
            if isinstance(input, Tensor):
                if not self._pays(module, input, inputs):
                    return ()
                break
        return _REPLACEMENTS[self.drops and not _torch_drops, self.caller is Caller.OTHER]

    def _pays(self, module: Any, input: Tensor, inputs: tuple[Any, ...]) -> bool:
        if input.is_nested:
            return False
        if self.caller is Caller.MULTIHEAD:
            # Inference has a single op of torch's, which a mode would turn off.
            is_training = module.training or needs_grad(input, module.out_proj.weight)
            return is_training and _is_ours(input)
        may_decode = self.caller is Caller.TRANSFORMERS or not module.training
        if may_decode and input.dim() > 2 and input.shape[-2] == 1:
            # A cache grows, so only a call that is never recomputed may go by its length.
            is_once = not (module.training or torch.is_grad_enabled())
            return is_once and _has_long_cache(input, inputs) and _is_ours(input)
        return _is_ours(input)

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


def _has_long_cache(token: Tensor, inputs: tuple[Any, ...]) -> bool:
    if token.is_cpu and token.is_floating_point() and not torch.compiler.is_compiling():
        for cache in inputs:
            if hasattr(cache, "get_seq_length"):  # as transformers' caches have
                least = _LONG_CACHE.get(token.element_size(), math.inf)
                return int(cache.get_seq_length()) * token.numel() >= least
    return False


def _is_recomputed_outside() -> bool:
    """Whether a reentrant checkpoint began inside the scope. Its recomputation will be torch's.

    Grad mode does not tell, if another such checkpoint has turned it off around the module.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    frame, forwards = inspect.currentframe(), set(_forward_codes(torch.autograd.Function))
    while frame and frame.f_code is not redirected.__code__:
        if id(frame.f_code) in forwards:
            return True
        frame = frame.f_back
    return False


def _forward_codes(base: type[torch.autograd.Function]) -> Iterator[int]:
    """Their ids, for every subclass. From torch 2.14 on, `apply` has no frame to look for."""
    for function in base.__subclasses__():
        yield id(getattr(inspect.unwrap(function.forward), "__code__", None))
        yield from _forward_codes(function)


def _is_written_out_by_torch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, grouped: bool
) -> bool:
    """Then its output is contiguous and not saved, so a caller may view it or write to it."""
    return (
        bool(p)
        or (mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)))
        or not query.dim() == key.dim() == value.dim() == 4
        or not query.shape[0] == key.shape[0] == value.shape[0]
        or not (grouped or query.shape[1] == key.shape[1] == value.shape[1])
        or query.shape[3] != value.shape[3]
        or not query.stride(3) == key.stride(3) == value.stride(3) == 1
    )


def _catcher(drops: bool, is_hand_written: bool) -> Callable[..., Any]:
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
            if not drops or _is_recomputed_outside():
                return NotImplemented
        elif not needs_grad(attn_mask) and torch_is_faster(query, key, value, is_causal):
            return NotImplemented
        output = attention(*tensors, dropout_p, is_causal, **options)
        grouped = options.get("enable_gqa", False)
        if is_hand_written and _is_written_out_by_torch(*tensors, dropout_p, grouped):
            return output.clone(memory_format=torch.contiguous_format)
        return output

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
        if functional.scaled_dot_product_attention is not _TORCHS:  # patched since the copy
            return NotImplemented
        for value in (*args, *kwargs.values()):
            if isinstance(value, (Tensor, Proxy)) and not is_plain(cast(Tensor, value)):
                return NotImplemented
        return copy(*args, **kwargs)

    return multihead


_REPLACEMENTS: dict[tuple[bool, bool], tuple[Replacement, ...]] = {
    (drops, is_hand_written): (
        (_TORCHS, _catcher(drops, is_hand_written)),
        (functional.multi_head_attention_forward, _multihead(_catcher(drops, False))),
    )
    for drops in (False, True)
    for is_hand_written in (False, True)
}
