"""Reads what the transformers Trainer saves: `trainer_state.json`, and the settings beside it."""

import json
import math
import re
from pathlib import Path
from typing import Any

from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.readers.json_lines import DECODER, read_records
from fusezoo.compare.readers.log import Log, open_text
from fusezoo.compare.readers.pickled_fields import read_pickled_fields
from fusezoo.compare.readers.settings import flatten

FILE_NAME = "trainer_state.json"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def state_files(folder: Path) -> list[Path]:
    """Those of an `output_dir` or a checkpoint: the folder's own, and its last checkpoint's."""
    saved = [f for f in folder.glob(f"checkpoint-*/{FILE_NAME}") if _checkpoint_step(f) >= 0]
    files = [folder / FILE_NAME, *sorted(saved, key=_checkpoint_step)[-1:]]
    return [file for file in files if file.is_file()]


def _checkpoint_step(file: Path) -> int:
    return int(match[1]) if (match := CHECKPOINT.fullmatch(file.absolute().parent.name)) else -1


def read_output_dir(folder: Path, metric: str | None) -> Log:
    first, *checkpoints = state_files(folder)
    state = _load(first)
    # The folder's own state may be that of a run which was later resumed.
    if checkpoints and _checkpoint_step(checkpoints[0]) > _whole(state, "global_step"):
        first, state = checkpoints[0], _load(checkpoints[0])
    # Whoever names a checkpoint knows that the run went on.
    log = _read(first, state, metric, may_be_cut=_checkpoint_step(folder / FILE_NAME) < 0)[0]
    log.path = folder
    _add_settings(log, folder)
    return log


def contradictions(recorded: Log, file: Path) -> list[str]:
    """An `output_dir` may be used again without a recorder, and keep the old recording."""
    if not (state_files(file.parent) and (each := recorded.curves.get("train_loss"))):
        return []
    try:
        logged = read_output_dir(file.parent, None).curves["loss"]
    except (UnusableInput, KeyError):
        return []
    since = logged.steps[:-1].max(initial=0)
    values = each.values[(since < each.steps) & (each.steps <= logged.last_step)].tolist()
    mean = sum(values) / len(values) if values else math.nan
    if not abs(mean - logged.last_value) > 1e-4 * max(1, abs(mean) / 10):
        return []
    return [
        f"at step {logged.last_step} the Trainer logged {logged.last_value:.5g}, but {file.name}, "
        f"which is compared, has {mean:.5g}: one is left from an earlier run, or compute_loss "
        f"adds to the model's loss. To compare the Trainer's, give the {FILE_NAME}"
    ]


def read_json(path: Path, metric: str | None = None) -> list[Log]:
    """A state under any name, or its `log_history` alone."""
    logs = _read(path, _load(path), metric, may_be_cut=_checkpoint_step(path) < 0)
    if path.name == FILE_NAME:
        _add_settings(logs[0], path.parent)
    return logs


def _load(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read()
    try:
        state = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON: {error}" if text.strip() else "is empty"
        raise UnusableInput(f"{path} {cause}") from None
    state = state if isinstance(state, dict) else {"log_history": state}
    if not isinstance(state.get("log_history"), list):
        raise UnusableInput(f"{path} has no log_history, as the Trainer's {FILE_NAME} has")
    return state


def _whole(state: dict[str, Any], key: str) -> int:
    return int(match[0]) if (match := re.match(r"\d{1,18}", str(state.get(key)))) else 0


def _read(path: Path, state: dict[str, Any], metric: str | None, may_be_cut: bool) -> list[Log]:
    try:
        logs = read_records(path, enumerate(state["log_history"], 1), metric)
    except UnusableInput as error:
        raise UnusableInput(str(error).replace(f"{path}, line", f"{path}, entry")) from None
    done, planned = _whole(state, "global_step"), _whole(state, "max_steps")
    control = flatten(state.get("stateful_callbacks"))
    stopped = control.get("TrainerControl.args.should_training_stop") == "true"
    if may_be_cut and done < planned and not stopped and "train_runtime" not in logs[0].columns:
        logs[0].summary = {"status": f"unfinished, at step {done} of {planned}"}
    logs[0].config = flatten(state.get("trial_params") or {})
    return logs


def _add_settings(log: Log, folder: Path) -> None:
    found: dict[str, Any] = {}
    folders = [folder, *(state.parent for state in state_files(folder))]
    for name in ("training_args.bin", "config.json", "adapter_config.json"):
        if not (file := next((f / name for f in folders if (f / name).is_file()), None)):
            continue
        try:
            if file.suffix == ".bin":
                found |= read_pickled_fields(file)
            else:
                with open_text(file) as text:
                    found["model" if file.stem == "config" else "adapter"] = json.load(text)
        except (ValueError, RecursionError):
            log.notes.append(f"{file} is damaged, so its settings are left out")
    log.config = flatten(found) | log.config
