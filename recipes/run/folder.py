"""The files of one run, and the rules for who may write them."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import yaml

from fusezoo._atomic import replace_text
from fusezoo.recipes.errors import RecipeError, naming
from fusezoo.recipes.settings import Config

FORMAT_VERSION = 1

_LOCK = ".lock"
# What `overwrite=true` removes. The checkpoint is first: it must not outlive its history.
_RUN_FILES = (
    "checkpoints/last.ckpt",
    "summary.json",
    "metrics.csv",
    "evidence.jsonl",
    "sample.txt",
    "energy.png",
    "tensorboard/events.out.tfevents.*",
)


def check_format(path: Path, content: object) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise RecipeError(f"{path} was not written by fusezoo-train: it has no format version")
    if version > FORMAT_VERSION:
        raise RecipeError(
            f"{path} has format {version} and this fusezoo reads up to {FORMAT_VERSION}; upgrade it"
        )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.metrics = self.path / "metrics.csv"
        self.pretrained = self.path / "pretrained"
        self._summary = self.path / "summary.json"
        self._config = self.path / "config.yaml"
        self._launch = self.path / "launch.json"

    def holds_run(self) -> bool:
        return self._launch.is_file()

    def check_unused(self) -> None:
        if self.holds_run():
            raise RecipeError(
                f"run_dir {self.path} already holds a run; "
                "add resume=true to continue it or overwrite=true to replace it"
            )
        if self.path.exists() and any(entry.name != _LOCK for entry in self.path.iterdir()):
            raise RecipeError(
                f"run_dir {self.path} is not empty; choose another, or add overwrite=true"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system lets go of the lock even when the process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise RecipeError(f"run_dir {self.path} is in use by a running process") from None
        with lock:
            yield

    def outputs(self) -> list[Path]:
        """What the recipe, callbacks and loggers of this folder's run added to the usual files."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            paths = [self.path / name for name in json.loads(self._summary.read_bytes())["outputs"]]
            return [path for path in paths if self.name_of(path) and path.exists()]
        return []

    def name_of(self, path: str | Path) -> str | None:
        """None for a path that is not below this folder."""
        root, full = self.path.resolve(), Path(path).resolve()
        return full.relative_to(root).as_posix() if root in full.parents else None

    def clear(self) -> None:
        for path in self.outputs():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for pattern in _RUN_FILES:
            for path in self.path.glob(pattern):
                path.unlink()

    def write_settings(self, config: Config, overrides: Sequence[str]) -> None:
        text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
        # The old config stays valid too, for whoever looks between the writes.
        digests = [_digest(text.encode()), *self._config_digest()]
        launch = {"format_version": FORMAT_VERSION, "overrides": overrides, "configs": digests}
        # An override is listed once the config has it, since one that is listed is not applied.
        so_far = self.given_overrides() if self.holds_run() else overrides
        with naming(self._config):
            replace_text(self._launch, json.dumps(launch | {"overrides": so_far}) + "\n")
            replace_text(self._config, text)
            replace_text(self._launch, json.dumps(launch) + "\n")

    def given_overrides(self) -> list[str]:
        """As `read_overrides`, but a damaged run has none."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return list(map(str, json.loads(self._launch.read_bytes())["overrides"]))
        return []

    def read_config(self) -> Config | None:
        """Call `read_overrides` first, which finds out whether this file was edited."""
        return yaml.safe_load(self._config.read_bytes()) if self._config.exists() else None

    def _config_digest(self) -> list[str]:
        return [_digest(self._config.read_bytes())] if self._config.exists() else []

    def read_overrides(self) -> list[str]:
        """The command-line settings that the run was given so far."""
        found = self._config_digest()
        try:
            launch = json.loads(self._launch.read_bytes())
            check_format(self._launch, launch)
            overrides = [str(override) for override in launch["overrides"]]
            edited = any(digest not in launch["configs"] for digest in found)
        except (ValueError, KeyError, TypeError) as error:
            raise RecipeError(f"{self._launch} is damaged: {error}") from error
        if edited:
            raise RecipeError(
                f"{self._config} was edited; delete it and give the changes on the command line"
            )
        return overrides

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity: they become null.
        text = json.dumps({"format_version": FORMAT_VERSION, **summary})
        strict = json.loads(text, parse_constant=lambda _: None)
        with naming(self._summary):
            replace_text(self._summary, json.dumps(strict, indent=2) + "\n")
