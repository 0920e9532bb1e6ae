"""`metrics.csv`: one row a step, on disk as soon as the step ends."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from fusezoo._atomic import replace_text
from fusezoo.recipes.errors import RecipeError

_FIRST_COLUMNS = ("step", "train_loss", "val_loss", "lr", "wall_time", "step_time")

Row = Mapping[str, float]


def read_history(path: Path, steps: int) -> list[Row]:
    """The rows of the first `steps` steps. Those after, maybe cut short by a crash, are unread."""
    if steps == 0:
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows: list[Row] = [
                {name: float(text) for name, text in row.items() if text} | {"step": step}
                for step, row in zip(range(1, steps + 1), csv.DictReader(file), strict=False)
                if int(row["step"]) == step
            ]
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        raise RecipeError(f"cannot continue the history in {path}: {error!r}") from error
    if len(rows) != steps:
        raise RecipeError(f"{path} lacks some of the {steps} steps that the checkpoint has done")
    return rows


class History:
    """Starts the file again from its first `steps` rows, and appends to it."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._columns = list(_FIRST_COLUMNS)
        self._rewrite(read_history(path, steps))

    def append(self, row: Row) -> None:
        if any(name not in self._columns for name in row):
            self._rewrite([*read_history(self._path, int(row["step"]) - 1), row])
            return
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._format([row]))

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(n for row in rows for n in row)]))
        header = {name: name for name in self._columns}
        replace_text(self._path, self._format([header, *rows]))

    def _format(self, rows: Iterable[Mapping[str, object]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
