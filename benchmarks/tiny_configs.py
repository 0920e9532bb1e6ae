"""Shrinks any config of transformers, by the names that its settings usually have."""

import copy
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

VOCABULARY = 128

_LAYERS = re.compile(r"(num_|n_)?(hidden_|decoder_|encoder_)?layers?|depth|num_blocks")
# The first pattern that fits a name gives the most that it may be.
_LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(mamba|ssm)_(n_|num_)heads|n_mamba_heads": 8,
    r".*(head_dim|head_size|d_head|headdim)|d_kv|kv_channels|dim_head": 16,
    r".*(key_value|kv|query)_(heads?|groups)|n_head_kv": 2,
    r".*heads?": 4,
    r".*(experts?_per_tok(en)?|top_?k|selected_experts)": 2,
    r".*n_groups?|topk_group": 1,
    r".*experts": 4,
    r".*(intermediate|ffn|inner|_ff|dff|mlp_dim).*": 96,
    r".*(_rank|d_state|state_size|chunk_size)": 16,
    r".*(hidden_size|hidden_dim|d_model|embd|embed_dim|emb_dim|embedding_(size|dim)|_width).*": 64,
    r"dim|d_embed|word_embed_proj_dim|(in|out)put_size": 64,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 4096,
}
# For configs that do not run otherwise: their defaults leave these out, or tie them to other sizes.
_MENDED = {
    "head_dim": 16,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "mamba_d_ssm": 64,
    "num_heads": 8,
    "encoder_hash_byte_group_vocab": 128,
    "attn_layer_indices": [1],
    "default_language": "en_XX",
    "is_decoder": True,
}


class _Way(NamedTuple):
    keeps_depth: bool
    mends: bool
    same_heads: bool
    drops_lists: bool


def tiny_configs(cls: Any) -> Iterator[Any]:
    """Candidates, of which the first that builds and runs will do."""
    tried = []
    for choices in itertools.product((False, True), repeat=len(_Way._fields)):
        with suppress(Exception):  # each config checks its settings in its own way
            if (settings := _shrunk(cls().to_dict(), _Way(*choices))) not in tried:
                tried.append(copy.deepcopy(settings))
                yield cls(**settings)


def _shrunk(settings: dict[str, Any], way: _Way) -> dict[str, Any]:
    depths = {v for name, v in settings.items() if _is_depth(name, v, way)}
    lists = {n: v for n, v in settings.items() if isinstance(v, list) and len(v) in depths}
    # A layer of each kind stays.
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=False)]
    kept = sorted({0, 1, *map(kinds.index, list(dict.fromkeys(kinds))[:3])})
    small: dict[str, Any] = {}
    for name, value in settings.items():
        if name in lists:
            if not way.drops_lists:
                small[name] = [_limited(name, value[i], way) for i in kept if i < len(value)]
        elif isinstance(value, dict):
            small[name] = _shrunk(value, way)
        elif _is_depth(name, value, way):
            small[name] = min(value, len(kept))
        elif re.search("token_(id|index)", str(name)) and value is not None:
            small[name] = value if type(value) is int and value < 3 else 0
        else:
            small[name] = _limited(str(name), value, way)
    if way.mends:
        small |= {name: value for name, value in _MENDED.items() if name in small}
        if "qk_rope_head_dim" in small:
            small["head_dim"] = small["qk_rope_head_dim"]
    return small


def _is_depth(name: Any, value: Any, way: _Way) -> bool:
    return not way.keeps_depth and type(value) is int and bool(_LAYERS.fullmatch(str(name)))


def _limited(name: str, value: Any, way: _Way) -> Any:
    limit = next((most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, name)), None)
    if way.same_heads and re.search("(key_value|kv)_heads?", name):
        limit = 4
    return min(value, limit) if limit and type(value) is int else value
