"""A folder of its own for each run of a sweep, named after its swept values."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser

from fusezoo.recipes.run.folder import RunFolder
from fusezoo.recipes.run.overrides import key_of

_MAX_NAME_BYTES = 255


def job_folder(job: HydraConf, arguments: Sequence[str]) -> RunFolder:
    """`arguments` is the sweep's command line."""
    overrides, root = list(job.overrides.task), Path(job.sweep.dir)
    typed = _sweeps(argument for argument in arguments if "=" in argument and argument[0] != "-")
    sweeper = job.sweeper
    swept = _sweeps(f"{key}={value}" for key, value in (sweeper.get("params") or {}).items())
    swept |= typed
    own = _values(overrides, swept)

    name = _name(own) or str(job.job.num)
    if own and not sweeper["_target_"].endswith(".BasicSweeper"):  # A search may repeat itself.
        name = f"{job.job.num}_{name}"
    checksum = hashlib.sha256(repr(own).encode()).hexdigest()[:8]
    marked = f"{name.encode()[:100].decode(errors='ignore')}_{checksum}"
    # Sweeps of 0.1.0 went by the command line alone, and took a name that two runs shared.
    older = _name(_values(overrides, typed)) or str(job.job.num)
    names = [marked, name, older] if name == _name(own) else [marked, name]
    folders = {n: RunFolder(root / n) for n in names if len(n.encode()) <= _MAX_NAME_BYTES}
    for folder in folders.values():
        if folder.holds_run() and _values(folder.given_overrides(), swept) == own:
            return folder

    is_shared = any(
        other != value and _name({key: other}).casefold() == _name({key: value}).casefold()
        for key, value in own.items()
        for other in swept[key]
    )
    is_free = name in folders and not is_shared and not folders[name].holds_run()
    return folders[name if is_free else marked]


def _sweeps(arguments: Iterable[str]) -> dict[str, list[str]]:
    """The swept keys, each with its values if they can be listed."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    return {
        sweep.key_or_group: list(sweep.sweep_string_iterator()) if sweep.is_discrete_sweep() else []
        for sweep in parser.parse_overrides(list(arguments))
        if sweep.is_sweep_override()
    }


def _values(overrides: Sequence[str], keys: Iterable[str]) -> dict[str, str]:
    return {key_of(o): o.partition("=")[2] for o in overrides if key_of(o) in keys}


def _name(values: dict[str, str]) -> str:
    """Such as `layers-fused_seed-1`. An `=` in a path would need quoting."""
    parts = (re.sub(r"[^\w.+-]+", "-", f"{key}-{value}") for key, value in values.items())
    return "_".join(part.strip("-") for part in parts)
