"""The format of a run's `evidence.jsonl`, which the recorders write: one JSON object a line.

    {"step": 0, "format_version": 1, "precision": "32-true", "weights": {name: summary}}
    {"step": 1, "batch": digest, "masks": digest or null, "gradients": {name: summary}}
    {"step": 2, "batch": digest, "masks": digest or null}

A summary is a tensor's norm and then a few fixed random projections of it, scaled so that the
distance between two tensors' projections estimates the distance between the tensors. It is null
for a tensor that is not finite. `Recorder` adds a "probe" of a few weights to each step.
"""

import json
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusezoo.compare.curve import Curve
from fusezoo.compare.errors import UnusableInput

FILE_NAME = "evidence.jsonl"
FORMAT_VERSION = 1
PROJECTIONS = 8

Summaries = dict[str, list[float] | None]


@dataclass
class Evidence:
    precision: str
    weights: Summaries
    batches: Curve
    """Each digest as a number, and 0 for none. So are the masks."""
    masks: Curve
    gradients: dict[int, Summaries]

    def then(self, later: "Evidence") -> "Evidence":
        """This, up to where a resumed run takes over."""
        batches, masks = self.batches.then(later.batches), self.masks.then(later.masks)
        gradients = self.gradients | later.gradients
        return Evidence(self.precision, self.weights, batches, masks, gradients)


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The header, then the steps. A killed run may leave a torn line at the end: it is skipped."""
    is_header = True
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.isspace() or not line.endswith(b"\n"):
                continue
            try:
                record = json.loads(line)
                if is_header and record["format_version"] > FORMAT_VERSION:
                    raise UnusableInput(
                        f"{path} was written by a newer fusezoo; upgrade to read it"
                    )
                _check(record, ["precision"] if is_header else ["batch", "masks"])
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise UnusableInput(
                    f"{path} is damaged at line {number}; restore it, or delete it to go on "
                    "without the gradient check"
                ) from None
            is_header = False
            yield record


def _check(record: dict[str, Any], texts: list[str]) -> None:
    summaries = [*record.get("weights", {}).values(), *record.get("gradients", {}).values()]
    if not (
        isinstance(record["step"], int)
        and 0 <= record["step"] < 2**53
        and all(isinstance(record[key], str | None) for key in texts)
        and all(s is None or len(array("d", s)) == 1 + PROJECTIONS for s in summaries)
    ):
        raise ValueError


def read_evidence(path: Path) -> Evidence | None:
    records = read_records(path)
    if not path.exists() or (header := next(records, None)) is None:
        return None
    steps, batches, masks, gradients = array("q"), array("d"), array("d"), {}
    for record in records:
        steps.append(record["step"])
        batches.append(zlib.crc32(ascii(record["batch"]).encode()) if record["batch"] else 0)
        masks.append(zlib.crc32(ascii(record["masks"]).encode()) if record["masks"] else 0)
        if "gradients" in record:
            gradients[record["step"]] = record["gradients"]
    digests = Curve.of(steps, batches), Curve.of(steps, masks)
    return Evidence(str(header["precision"]), header.get("weights", {}), *digests, gradients)
