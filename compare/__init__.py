"""`fusezoo-compare` says whether training runs agree, and the recorders give it the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusezoo.compare.recording.loop import Recorder
    from fusezoo.compare.recording.trainer import TrainerRecorder

__all__ = ["Recorder", "TrainerRecorder"]

_MODULES = {"Recorder": "loop", "TrainerRecorder": "trainer"}


def __getattr__(name: str) -> Any:
    """On first use, since reading logs needs neither torch nor transformers."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.recording.{_MODULES[name]}"), name)
