"""Lightning's checkpoint, written atomically, with a format version, and loaded without pickle."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fusezoo._atomic import replacing
from fusezoo.recipes.errors import RecipeError, naming
from fusezoo.recipes.run.folder import FORMAT_VERSION, check_format


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load does not look at the checksums.
                raise RecipeError(f"{path} is damaged: its content does not match its checksums")
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise RecipeError(
            f"{path} is damaged, or holds a state that is more than tensors and plain values"
        ) from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise RecipeError(f"{path} is damaged, or is not a checkpoint of fusezoo-train") from error
    check_format(path, checkpoint)
    return checkpoint


class CheckpointFile(TorchCheckpointIO):
    """The base class goes through the system's temporary folder, which may be another disk."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with naming(target), replacing(target) as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
            except RuntimeError as error:  # How torch reports a full disk.
                cause = error.__context__ or error
                raise RecipeError(f"cannot write {target}: {cause}") from error

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))
