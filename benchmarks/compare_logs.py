"""The time and peak memory of `fusezoo-compare`, start to end, on two long logs of each format."""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

Rows = Iterator[tuple[int, float]]


def _write_csv(path: Path, rows: Rows) -> None:
    with path.open("w") as file:
        file.write("step,train_loss,val_loss,lr,wall_time\n")
        for step, loss in rows:
            file.write(f"{step},{loss},{'' if step % 1000 else loss},{1 / step},{step / 7}\n")


def _write_json_lines(path: Path, rows: Rows) -> None:
    with path.open("w") as file:
        for step, loss in rows:
            file.write(json.dumps({"step": step, "loss": loss, "lr": 1 / step}) + "\n")


def _write_trainer_state(path: Path, rows: Rows) -> None:
    with path.open("w") as file:
        file.write('{"log_history": [')
        for step, loss in rows:
            entry = {"epoch": step / 7, "grad_norm": loss / 3, "learning_rate": 1 / step}
            file.write("," * (step > 1) + json.dumps(entry | {"loss": loss, "step": step}) + "\n")
        file.write("]}")


def _write_events(path: Path, rows: Rows) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("wb") as file:
        writer = RecordWriter(file)
        for step, loss in rows:
            event = Event(step=step, wall_time=step / 7)
            event.summary.value.add(tag="train/loss", simple_value=loss)
            writer.write(event.SerializeToString())


WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    "csv": _write_csv,
    "jsonl": _write_json_lines,
    "json": _write_trainer_state,
    "tfevents": _write_events,
}


def _rows(count: int, rounding: float) -> Rows:
    noise = random.Random(0)
    for step in range(1, count + 1):
        yield step, 2 + math.exp(-5 * step / count) + noise.gauss(0, 0.02) + rounding * (-1) ** step


def _measure(logs: list[Path], out: Path) -> tuple[float, float]:
    """Seconds and megabytes. A child's peak starts from its parent's, so this one stays small."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "fusezoo.compare", *map(str, logs), f"--out={out}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as program:
        _, status, usage = os.wait4(program.pid, 0)
    if status:
        sys.exit(f"{logs[0].name} and {logs[1].name} should agree")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare_logs", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--rows", type=int, default=10**6)
    arguments = parser.parse_args()
    for suffix in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            logs = [Path(folder, f"{name}.{suffix}") for name in ("stock", "fused")]
            for log, rounding in zip(logs, (0, 1e-6), strict=True):
                WRITERS[suffix](log, _rows(arguments.rows, rounding))
            seconds, peak = _measure(logs, Path(folder))
            size = logs[0].stat().st_size / 1e6
            print(f"{suffix:<10}{size:5.0f} MB a file{seconds:7.1f} s{peak:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
