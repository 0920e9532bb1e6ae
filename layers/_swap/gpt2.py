"""The GPT-2 block: attention's output bias and dropout, the residual sum and `ln_2` in one kernel.

Its MLP is a chain, fused on its own.
"""

import ast
import inspect
import textwrap
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusezoo.layers._swap import joins
from fusezoo.layers._swap.attention_dropout import attention_through
from fusezoo.layers._swap.dataflow import Symbol, trace, unknown_version
from fusezoo.layers._swap.retype import Match, class_of
from fusezoo.layers._swap.sublayers import RESIDUAL_NORM, require_joinable

# Checkpointing is applied again to every subclass. The other renames `past_key_values`.
_KNOWN_DECORATORS = {"forward_with_checkpointing", "wrapped_func"}
_CACHE_NAMES = ("cache", "past_key_values")  # the newer name first
_KNOWN_NAMES = {
    *("ln_1", "attn", "ln_2", "mlp"),
    *("hasattr", "ValueError", "ln_cross_attn", "crossattention"),
}


def _identity(input: Tensor) -> Tensor:
    return input


def _parameters(cache_name: str) -> tuple[str, ...]:
    encoder = "encoder_hidden_states", "encoder_attention_mask"
    return "hidden_states", cache_name, "attention_mask", *encoder, "use_cache"


@dataclass(frozen=True)
class GPT2Block:
    attention_class: type[nn.Module]
    cache_name: str

    def __call__(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # which cannot trace the copy below
            return NotImplemented
        positional = dict(zip(_parameters(self.cache_name), args, strict=False))
        defaults = {self.cache_name: None, "attention_mask": None, "use_cache": False}
        options: dict[str, Any] = defaults | positional | kwargs
        hidden_states = options.pop("hidden_states", None)
        encoder_states = options.pop("encoder_hidden_states", None)
        options.pop("encoder_attention_mask", None)
        attention = block.attn
        if (
            len(positional.keys() | kwargs.keys()) != len(args) + len(kwargs)  # a TypeError
            or encoder_states is not None
            or all(name in options for name in _CACHE_NAMES)
            or type(attention) is not self.attention_class
            or not (joins.is_unobserved(attention) and joins.takes_kernels(hidden_states))
        ):
            return NotImplemented
        # A shallow copy runs the library's own attention, up to the two steps that we take over.
        headless = object.__new__(self.attention_class)
        vars(headless).update(vars(attention), c_proj=_identity, resid_dropout=_identity)
        normed = block.ln_1(hidden_states)
        with attention_through(getattr(attention, "attn_dropout", None), hidden_states):
            context, _ = headless.forward(normed, **options)
        normed, total = joins.add_norm(
            context, attention.resid_dropout, hidden_states, block.ln_2, linear=attention.c_proj
        )
        return total + block.mlp(normed)


def _expected(
    cache_name: str, self: Any, hidden: Symbol, cache: Symbol, mask: Symbol, *rest: Any
) -> Any:
    options = {cache_name: cache, "attention_mask": mask, "use_cache": rest[-1]}
    attended, _ = self.attn(self.ln_1(hidden), **options)
    total = attended + hidden
    return total + self.mlp(self.ln_2(total))


def match_gpt2_block(block: Any) -> Match | None:
    if not any(cls.__name__.endswith("GPT2Block") for cls in type(block).__mro__):
        return None
    forward: Any = class_of(block).forward
    while hasattr(forward, "__wrapped__"):
        if forward.__code__.co_name not in _KNOWN_DECORATORS:
            raise unknown_version(f"its forward is wrapped in {forward.__code__.co_name}")
        forward = forward.__wrapped__
    taken = tuple(inspect.signature(forward).parameters)[1:]
    cache_name = next((n for n in _CACHE_NAMES if taken == (*_parameters(n), "kwargs")), None)
    if cache_name is None:
        raise unknown_version(f"its forward takes {', '.join(taken)}")
    if others := sorted(set(forward.__code__.co_names) - _KNOWN_NAMES):
        raise unknown_version(f"its forward also uses {', '.join(others)}")
    inputs = Symbol("input"), Symbol("cache"), Symbol("mask"), None, None, Symbol("use_cache")
    if trace(block, forward, *inputs) != trace(block, partial(_expected, cache_name), *inputs):
        raise unknown_version("it calls its child modules in another way")
    _require_projection_last(type(block.attn))
    require_joinable(block.attn.resid_dropout, block.ln_2)
    fusion = GPT2Block(type(block.attn), cache_name)
    return Match(fusion, RESIDUAL_NORM, ("attn.resid_dropout", "ln_2"))


def _require_projection_last(attention: type[nn.Module]) -> None:
    """Checks that the attention stores nothing and returns `resid_dropout(c_proj(...))` first."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(attention.forward))).body[0]
    except (OSError, TypeError, SyntaxError) as error:
        raise unknown_version("the source of its attention cannot be read") from error
    ending = [
        "attn_output = self.c_proj(attn_output)",
        "attn_output = self.resid_dropout(attn_output)",
        "return (attn_output, attn_weights)",
    ]
    earlier = [node for statement in function.body[:-3] for node in ast.walk(statement)]
    if [ast.unparse(node) for node in function.body[-3:]] != ending or any(
        map(_interferes, earlier)
    ):
        raise unknown_version("its attention does not simply end in c_proj and resid_dropout")


def _interferes(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr in ("c_proj", "resid_dropout") or isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.Return)
