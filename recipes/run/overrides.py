"""Hydra's `key=value` arguments: merging them, quoting paths in them, explaining their errors."""

import os
import re
from collections.abc import Callable, Iterable, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException

from fusezoo.recipes.errors import one_line
from fusezoo.recipes.settings import unknown_key

_PATH_KEYS = ("data.path", "data.tokenizer", "model.name", "run_dir")
_SWEEP_FLAGS = ("-m", "--multirun")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def merge_overrides(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    replaced = {key_of(override) for override in later}
    return [*(override for override in earlier if key_of(override) not in replaced), *later]


def prepare_arguments(arguments: Sequence[str]) -> list[str]:
    """Accept what Hydra would not: `--multirun` between settings, and any path unquoted."""
    sweep = ["--multirun"] if any(argument in _SWEEP_FLAGS for argument in arguments) else []
    resumes = any(argument.lower() in ("resume=true", "resume=auto") for argument in arguments)
    prepared = []
    for argument in arguments:
        if resumes and re.match(r"(?!hydra\.)\w+\.[\w.]+=", argument):
            # Hydra would look for the key in the default setup. The run's own is checked later.
            argument = f"++{argument}"
        key, equals, value = argument.partition("=")
        if equals and key_of(key) in _PATH_KEYS and not value.startswith(("'", '"')):
            is_swept = sweep and key_of(key) != "run_dir"
            values = re.findall(r"\[.*?\](?=,|$)|[^,]+", value) if is_swept else [value]
            quote = _quote_paths if key_of(key) == "data.path" else _quote
            prepared.append(f"{key}={','.join(map(quote, values or ['']))}")
        elif argument not in _SWEEP_FLAGS:
            prepared.append(argument)
    return sweep + prepared


def _quote_paths(value: str) -> str:
    """A path, or a list of them in brackets. A file with such a name wins."""
    if not (value.startswith("[") and value.endswith("]")) or os.path.exists(value):
        return _quote(value)
    paths = re.findall(r"""\s*('[^']*'|"[^"]*"|[^,]+)""", value[1:-1])
    quoted = (path if path[0] in "'\"" else _quote(path.strip()) for path in paths)
    return f"[{','.join(quoted)}]"


def _quote(path: str) -> str:
    """Hydra's grammar refuses `=`, brackets and non-ASCII letters, and reads `007` as a number."""
    try:
        value = OverridesParser.create().parse_override(f"path={path}")
        if not value.is_sweep_override() and (value.value() == path or path == "null"):
            return path
    except HydraException:
        pass
    return QuotedString(path, Quote.single).with_quotes()


def explain(error: BaseException, known_keys: Callable[[], Iterable[str]]) -> str:
    """One line for an error of Hydra's or OmegaConf's."""
    text = str(error)
    if isinstance(error, OverrideParseException):
        return f"cannot read the argument {error.override!r}: expected key=value"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group} must be one of {', '.join(error.options)}, got {name!r}"
    if unknown := re.match(r"Could not override '([^']+)'", text):
        is_open = unknown[1].startswith(("trainer.", "callbacks.", "loggers."))
        hint = f" To add an argument of Lightning's, write +{unknown[1]}=" if is_open else ""
        return unknown_key(unknown[1], known_keys()) + hint
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", text):
        return f"{ambiguous[1]} has several values: add --multirun to sweep over them"
    return one_line(Exception(text.partition("Config search path")[0]))
