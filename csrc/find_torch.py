"""Finds the torch to build against without importing it, which takes longer than many a build."""

import functools
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

REQUIREMENT = "torch>=2.11"
_OLDEST = (2, 11)


def _importable() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def _of_the_user() -> Path | None:
    """pip hides the user's packages from a build by environment variables, which -E ignores."""
    ask = "import importlib.util as util; print(util.find_spec('torch').origin)"
    done = subprocess.run([sys.executable, "-E", "-c", ask], capture_output=True, text=True)
    return None if done.returncode else Path(done.stdout.strip()).parent


def _is_recent(folder: Path) -> bool:
    version = folder / "version.py"
    found = version.exists() and re.search(r"__version__ = .(\d+)\.(\d+)", version.read_text())
    return bool(found and (int(found[1]), int(found[2])) >= _OLDEST)


@functools.cache
def find_torch() -> Path | None:
    for find in (_importable, _of_the_user):
        if (folder := find()) and _is_recent(folder):
            return folder
    return None
