"""Finds the logs at or below a path, and gives each to the reader of its format."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers import columns, evidence_file, trainer_state
from fusezoo.compare.readers.csv_file import read_csv
from fusezoo.compare.readers.json_lines import read_json_lines
from fusezoo.compare.readers.log import Log, check_size, open_text
from fusezoo.compare.readers.settings import read_yaml
from fusezoo.compare.readers.tensorboard_events import is_event_file, read_events

Source = Callable[[str | None], list[Log]]
"""Reads a file or a folder, given --metric."""

_METRICS = ("metrics.csv", "metrics.jsonl")
_JSON_LINES = (".jsonl", ".ndjson")
_LOOSE_FILES = (".csv", ".tsv", *_JSON_LINES)
_NEWEST_SUMMARY_VERSION = 1


def find_sources(path: Path) -> list[Source]:
    if not path.exists():
        raise UnusableInput(f"{path} does not exist")
    if not path.is_dir():
        return [_file_source(path)]
    sources = list(_in_folder(path)) or [
        _file_source(file)
        for file in sorted(path.rglob("*"), key=lambda file: _by_value(str(file)))
        if file.suffix.lower() in _LOOSE_FILES and file.name != evidence_file.FILE_NAME
    ]
    if not sources:
        raise UnusableInput(
            f"{path} has no metrics.csv, {trainer_state.FILE_NAME}, TensorBoard events or other "
            "log, nor has any folder below it; after the Trainer, call trainer.save_state()"
        )
    return sources


def _file_source(path: Path) -> Source:
    check_size(path)
    return functools.partial(_read_file, path)


def _in_folder(folder: Path) -> Iterator[Source]:
    entries = sorted(folder.iterdir(), key=lambda entry: _by_value(entry.name))
    names = {entry.name for entry in entries}
    if metrics := next((folder / name for name in _METRICS if name in names), None):
        yield _file_source(metrics)
        return
    if states := trainer_state.state_files(folder):
        check_size(*states)
        yield lambda metric: [trainer_state.read_output_dir(folder, metric)]
        return
    if "config.yaml" in names and names & {"launch.json", "summary.json"}:
        yield functools.partial(_refuse_unstarted, folder)
        return
    below = [e for e in entries if e.is_dir() and e.name[0] != "." and not e.is_symlink()]
    splits = [entry for entry in below if columns.names_a_split(entry.name) and _events_in(entry)]
    splits = splits if len({columns.split_of(entry.name) for entry in splits}) > 1 else []
    if events := [file for part in [folder, *splits] for file in _events_in(part)]:
        check_size(*events)
        yield lambda metric: [_with_neighbours(read_events(folder, events, metric), folder)]
    for entry in below:
        if entry not in splits:
            yield from _in_folder(entry)


def _events_in(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if is_event_file(file.name) and file.is_file())
    return sorted(files, key=lambda file: _by_value(file.name, r"(\d+)"))


def _by_value(name: str, number: str = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)") -> list[Any]:
    """Sorts `lr-0.003` before `lr-0.01`, and `version_2` before `version_10`."""
    return [float(part) if i % 2 else part for i, part in enumerate(re.split(number, name))]


def _refuse_unstarted(folder: Path, metric: str | None) -> list[Log]:
    raise UnusableInput(f"{folder} has no metrics.csv: that run never took a step")


def _read_file(path: Path, metric: str | None) -> list[Log]:
    if is_event_file(path.name):
        return [_with_neighbours(read_events(path, [path], metric), path.parent)]
    with open_text(path) as file:
        start = file.read(2**16).lstrip()
    suffix = path.suffix.lower()
    has_an_object_a_line = re.match(r"\{.*\}\s*\n\s*\{", start) is not None
    if (suffix in _JSON_LINES and not start.startswith("[")) or has_an_object_a_line:
        logs = read_json_lines(path, metric)
    elif suffix in (".json", *_JSON_LINES) or start.startswith("{"):
        logs = trainer_state.read_json(path, metric)
    else:
        logs = read_csv(path, metric)
    # A file under another name is a loose export: its neighbours may be about another run.
    if path.name in _METRICS and len(logs) == 1:
        _with_neighbours(logs[0], path.parent).path = path.parent
        logs[0].notes += trainer_state.contradictions(logs[0], path)
    return logs


def _with_neighbours(log: Log, folder: Path) -> Log:
    for file in (folder / "config.yaml", folder / "hparams.yaml"):
        try:
            if file.exists() and (config := read_yaml(file)):
                log.config |= config
                break
        except ValueError as error:
            if file.name == "config.yaml":
                raise UnusableInput(f"{file} is not valid YAML: {error}") from None
            log.notes.append(f"{file} is passed over, as it is not valid YAML: {error}")
    log.summary |= _read_summary(folder / "summary.json")
    log.evidence = evidence_file.read_evidence(folder / evidence_file.FILE_NAME)
    return log


def _read_summary(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        with open_text(path) as file:
            summary = dict(json.load(file))
        too_new = summary.get("format_version", 1) > _NEWEST_SUMMARY_VERSION
    except (ValueError, TypeError) as error:
        raise UnusableInput(f"{path} is damaged: {error}") from None
    if too_new:
        raise UnusableInput(f"{path} was written by a newer fusezoo; upgrade to read it")
    return summary if "format_version" in summary else {}  # Otherwise it is someone else's.
