"""Lightning's checkpoint, written atomically, with a format version, and loaded without pickle."""

import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fusezoo._atomic import replacing
from fusezoo.recipes.errors import RecipeError
from fusezoo.recipes.run.folder import FORMAT_VERSION, check_format


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        raise RecipeError(f"{path} is damaged, or is not a checkpoint of fusezoo-train") from error
    check_format(path, checkpoint)
    return checkpoint


class CheckpointFile(TorchCheckpointIO):
    """The base class goes through the system's temporary folder, which may be another disk."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        target = Path(path)
        target.parent.mkdir(exist_ok=True)
        with replacing(target) as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
            except RuntimeError as error:  # How torch reports a full disk.
                cause = error.__context__ or error
                raise RecipeError(f"cannot write {target}: {cause}") from error

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))
