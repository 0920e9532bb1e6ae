"""A recorder's files. Each row is on disk as soon as its step ends."""

import csv
import io
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fusezoo._atomic import replace_text
from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers import evidence_file

_FIRST_COLUMNS = ("step", "train_loss", "val_loss", "wall_time")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """The error of a full disk has no path of its own."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from None


def write(path: Path, text: str) -> None:
    with _naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, text)


def append(path: Path, text: str) -> None:
    with _naming(path), path.open("a", encoding="utf-8", newline="") as file:
        file.write(text)


class MetricsFile:
    """`metrics.csv`, started again from its first `steps_done` steps."""

    def __init__(self, run_dir: Path, steps_done: int) -> None:
        self._path = run_dir / "metrics.csv"
        self._columns = list(_FIRST_COLUMNS)
        try:
            rows = (
                [row for row in self._read() if int(row["step"]) <= steps_done]
                if steps_done
                else []
            )
            elapsed = float(rows[-1]["wall_time"]) if rows else 0.0
        except (ValueError, TypeError, KeyError, csv.Error) as error:
            raise UnusableInput(f"{self._path} is damaged: {error!r}") from None
        self._began = time.perf_counter() - elapsed
        self._rewrite(rows)

    @staticmethod
    def check_ours(run_dir: Path) -> None:
        path = run_dir / "metrics.csv"
        if path.exists() and not (run_dir / evidence_file.FILE_NAME).exists():
            with path.open(encoding="utf-8", errors="replace") as file:
                if not file.readline().startswith(",".join(_FIRST_COLUMNS)):
                    raise FileExistsError(
                        f"{path} is not a recorder's, and would be lost; give another run_dir"
                    )

    def add(self, step: int, values: Mapping[str, float]) -> None:
        row = {**values, "step": step, "wall_time": round(time.perf_counter() - self._began, 6)}
        if row.keys() <= set(self._columns):
            append(self._path, self._format([row]))
        else:
            self._rewrite([*self._read(), row])

    def _read(self) -> list[dict[str, str]]:
        text = self._path.read_text(encoding="utf-8-sig") if self._path.exists() else ""
        complete_lines, _, _ = text.rpartition("\n")
        return list(csv.DictReader(io.StringIO(complete_lines)))

    def _rewrite(self, rows: Sequence[Mapping[str, object]]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(n for row in rows for n in row)]))
        write(self._path, self._format([{name: name for name in self._columns}, *rows]))

    def _format(self, rows: Sequence[Mapping[str, object]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
