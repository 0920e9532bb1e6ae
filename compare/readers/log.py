"""What every reader returns, and how it opens a file."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO, TypeVar

from fusezoo.compare.curve import Curve, Steps
from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers.evidence_file import Evidence

LARGEST_FILE = 512 * 2**20

_Log = TypeVar("_Log", bound="Log")


@dataclass(eq=False)
class Log:
    """What a file or a folder says of one run."""

    path: Path
    label: str = ""
    """Which run it is, where a file has several."""
    columns: list[str] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    """The columns that are wanted and have values."""
    blank: list[str] = field(default_factory=list)
    """The losses that have a column, and no value in it."""
    wall_time: Curve = field(default_factory=Curve.of)
    rows: Steps = field(default_factory=lambda: Curve.of().steps)
    """The steps that have a row, in formats that may write a NaN as an empty cell."""
    config: dict[str, str] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    evidence: Evidence | None = None
    notes: list[str] = field(default_factory=list)
    continued_in: list[Path] = field(default_factory=list)
    steps_skipped: int = 0
    """By the logger's count, each time that the run was resumed."""
    may_be_no_run: bool = False
    """TensorBoard's writers also leave folders that hold only, say, hyper-parameters."""

    def shifted(self: _Log, by: int) -> _Log:
        """With other step numbers. The evidence counts for itself."""
        return replace(
            self,
            curves={name: Curve(c.steps + by, c.values) for name, c in self.curves.items()},
            wall_time=Curve(self.wall_time.steps + by, self.wall_time.values),
            rows=self.rows + by,
        )


def check_size(*paths: Path) -> None:
    for path in paths:
        if (size := path.stat().st_size) > LARGEST_FILE:
            raise UnusableInput(
                f"{path} is too large: {size / 2**20:,.0f} MiB, and the limit is "
                f"{LARGEST_FILE // 2**20} MiB a file; export its step and loss columns alone"
            )


def open_text(path: Path) -> TextIO:
    check_size(path)
    with path.open("rb") as file:
        return path.open(encoding=json.detect_encoding(file.read(4)), errors="replace")
