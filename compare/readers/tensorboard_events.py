"""Reads TensorBoard's event files, with the `tensorboard` package."""

import contextlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fusezoo.compare.curve import Curve
from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers import columns
from fusezoo.compare.readers.log import Log
from fusezoo.compare.readers.settings import flatten
from fusezoo.compare.readers.table import since_start

# The Trainer logs its arguments and the model's config as text.
_SETTINGS = {"args/text_summary": "", "model_config/text_summary": "model"}
_RECORD_FRAME_BYTES = 16


def is_event_file(name: str) -> bool:
    return "tfevents" in name


def read_events(path: Path, files: Sequence[Path], metric: str | None = None) -> Log:
    """One run, from files in the order written. A later one takes over where it begins."""
    log = Log(path, may_be_no_run=True)
    for file in files:
        # Keras and `add_scalars` keep `train` and `validation` apart in folders, under one tag.
        prefix = "" if path in (file, file.parent) else f"{file.parent.name}/"
        try:
            _add_file(log, file, prefix, metric)
        except ImportError:
            raise UnusableInput(
                f"reading {file} needs a package: pip install 'fusezoo[tensorboard]'"
            ) from None
    log.wall_time = since_start(log.wall_time)
    return log


def _add_file(log: Log, file: Path, prefix: str, metric: str | None) -> None:
    from tensorboard.util.tensor_util import make_ndarray

    wanted: dict[str, bool] = {}
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for event in _events(log, file):
        for value in event.summary.value:
            tag = value.tag
            if tag not in wanted:
                wanted[tag] = columns.is_wanted(tag, metric)
            if tag in _SETTINGS:
                with contextlib.suppress(ValueError, IndexError):
                    log.config |= flatten(json.loads(value.tensor.string_val[0]), _SETTINGS[tag])
            elif wanted[tag] and value.HasField("simple_value"):
                points[tag].extend((event.step, value.simple_value, event.wall_time))
            elif wanted[tag] and value.HasField("tensor"):
                tensor = make_ndarray(value.tensor)
                if tensor.size == 1 and tensor.dtype.kind in "fiu":
                    points[tag].extend((event.step, tensor.item(), event.wall_time))
    log.columns = list(dict.fromkeys([*log.columns, *(prefix + tag for tag in wanted)]))
    for tag, flat in points.items():
        name = prefix + tag
        name = prefix[:-1] if prefix and tag.lower() in columns.words(prefix) else name
        log.curves[name] = log.curves.get(name, Curve.of()).then(Curve.of(flat[::3], flat[1::3]))
    if points and columns.split_of(prefix) == "train":
        flat = max(points.values(), key=len)
        log.wall_time = log.wall_time.then(Curve.of(flat[::3], flat[2::3]))


def _events(log: Log, file: Path) -> Iterator[Any]:
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    size, read = file.stat().st_size, 0
    # An absolute path cannot be taken for a URL.
    for record in RawEventFileLoader(str(file.absolute())).Load():
        read += len(record) + _RECORD_FRAME_BYTES
        yield Event.FromString(record)
    if size and not read:
        raise UnusableInput(f"{file} is not a TensorBoard event file")
    if read < size:  # The loader stops there without a word.
        log.notes.append(f"{file} is cut short or damaged after byte {read:,} of {size:,}")
        log.summary = {"status": "unknown, as its last event file cannot be read to the end"}
    else:
        log.summary = {}
