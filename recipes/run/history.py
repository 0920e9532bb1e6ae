"""`metrics.csv`: one row a step, on disk as soon as the step ends."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from fusezoo._atomic import replace_text
from fusezoo.recipes.errors import RecipeError, naming
from fusezoo.recipes.run.steps import AfterStep, StepMetrics
from fusezoo.recipes.run.summary import Summary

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


class MetricsFile(AfterStep):
    """Unlike Lightning's CSVLogger, it continues the file of a resumed run."""

    def __init__(self, path: Path, metrics: StepMetrics, summary: Summary) -> None:
        self._path, self._metrics, self._summary = path, metrics, summary
        self._columns = list(_FIRST_COLUMNS)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = trainer.global_step
        if trainer.is_global_zero:
            self._rewrite(read_history(self._path, self._steps))

    def after_step(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero:
            return
        step, wall_time = trainer.global_step, round(self._summary.values["wall_time"], 6)
        row = self._metrics.values | self._metrics.pace | {"step": step, "wall_time": wall_time}
        if step == self._steps or any(name not in self._columns for name in row):
            self._rewrite([*read_history(self._path, step - 1), row])
        else:
            with naming(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._format([row]))
        self._steps = step

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(n for row in rows for n in row)]))
        header = {name: name for name in self._columns}
        with naming(self._path):
            replace_text(self._path, self._format([header, *rows]))

    def _format(self, rows: Iterable[Mapping[str, object]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
