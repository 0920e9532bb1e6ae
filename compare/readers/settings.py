"""A run's settings as flat text, and the precision that they state."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fusezoo.compare.readers.log import open_text

# From fine to coarse, as Lightning begins their names.
PRECISIONS = ("64", "32", "16", "bf16")

# These say where a run is kept and how it was started, not what it computes. Tokens are secrets.
_LEFT_OUT = re.compile(
    r"resume|overwrite|_.*|(.*[._])?(hub_token|api_key)"
    r"|(.*\.)?((run|output|log|logging|save|default_root)_dir|run_name|ckpt_path|resume_from_\w+)"
)
_PRECISION_NAME = re.compile(r"(?:torch\.)?(b)?(?:f|fp|float)?(16|32|64)(?:-mixed|-true)?")
_MOST_YAML_NODES = 100_000


def flatten(value: Any, key: str = "") -> dict[str, str]:
    if isinstance(value, dict):
        flat: dict[str, str] = {}
        for name, item in value.items():
            flat |= flatten(item, f"{key}.{name}" if key else str(name))
        return flat
    if _LEFT_OUT.fullmatch(key) and not key.startswith("_target_"):
        return {}
    return {key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}


def read_yaml(path: Path) -> dict[str, str]:
    """Keeps every value as text, and builds no objects from Python tags. Raises ValueError."""
    visited = 0

    def plain(node: yaml.Node, parents: tuple[yaml.Node, ...]) -> Any:
        nonlocal visited
        if (visited := visited + 1) > _MOST_YAML_NODES:
            raise ValueError("it has too many entries")
        if isinstance(node, yaml.ScalarNode):
            if re.fullmatch(r"-?\d\.0e[-+]\d+", node.value):  # YAML's 1.0e-08 is JSON's 1e-08.
                return repr(float(node.value))
            return node.value or node.tag.partition("python/name:")[2]
        if node in parents:
            return "..."
        parents = (*parents, node)
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, parents) for item in node.value]
        fields = {str(key.value): item for key, item in node.value}
        for content in fields.keys() & {"_content", "_val"}:  # OmegaConf's containers and values.
            return plain(fields[content], parents)
        mapping = {key: plain(item, parents) for key, item in fields.items()}
        match mapping.get("state"):
            case [function, _, dict(keywords), _]:  # A functools.partial.
                return {"_target_": function, **keywords}
        return mapping

    try:
        with open_text(path) as file:
            root = yaml.compose(file, yaml.BaseLoader)
        return flatten(plain(root, ())) if root else {}
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def precision_named(text: str) -> str | None:
    """One of `PRECISIONS`, for a name such as `bf16-mixed`, `float32` or `16`."""
    match = _PRECISION_NAME.fullmatch(text.lower())
    name = match and ("bf" if match[1] else "") + match[2]
    return name if name in PRECISIONS else None


def precision_in(config: Mapping[str, str]) -> str | None:
    """The coarsest that any setting states."""
    found = []
    for key, value in config.items():
        name = key.rpartition(".")[2]
        if name in ("precision", "mixed_precision"):
            found.append(precision_named(value))
        elif name in ("dtype", "torch_dtype") and precision_named(value) != "32":
            found.append(precision_named(value))  # float32 weights may well be under autocast.
        elif name in ("bf16", "fp16") and value.lower() == "true":
            found.append(precision_named(name))
    if not any(found) and config.get("bf16") == config.get("fp16") == "false":
        return "32"
    return max(filter(None, found), key=PRECISIONS.index, default=None)
