"""The format of a run's `evidence.jsonl`, which `RunEvidence` writes: one JSON object a line.

    {"step": 0, "format_version": 1, "precision": "32-true", "weights": {name: summary}}
    {"step": 1, "batch": digest, "masks": digest or null, "gradients": {name: summary}}
    {"step": 2, "batch": digest, "masks": digest or null}

A summary is a tensor's norm and then a few fixed random projections of it, scaled so that the
distance between two tensors' projections estimates the distance between the tensors. It is null
for a tensor that is not finite.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusezoo.compare.errors import UnusableInput

FILE_NAME = "evidence.jsonl"
FORMAT_VERSION = 1
PROJECTIONS = 8

Summaries = dict[str, list[float] | None]


@dataclass
class Evidence:
    precision: str
    weights: Summaries
    batches: dict[int, str | None]
    masks: dict[int, str | None]
    gradients: dict[int, Summaries]


def read_records(path: Path) -> list[dict[str, Any]]:
    """The complete lines of the file; a killed run may leave a torn one at the end."""
    *complete_lines, _ = path.read_bytes().split(b"\n")
    return [json.loads(line) for line in complete_lines if line.strip()]


def read_evidence(path: Path) -> Evidence | None:
    if not path.exists():
        return None
    try:
        header, *steps = read_records(path)
        if header["format_version"] > FORMAT_VERSION:
            raise UnusableInput(f"{path} was written by a newer fusezoo; upgrade to read it")
        return Evidence(
            precision=str(header["precision"]),
            weights=_checked(header.get("weights", {})),
            batches={int(r["step"]): r["batch"] for r in steps},
            masks={int(r["step"]): r["masks"] for r in steps},
            gradients={int(r["step"]): _checked(r["gradients"]) for r in steps if "gradients" in r},
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UnusableInput(f"{path} is damaged: {error!r}") from None


def _checked(summaries: dict[str, Any]) -> Summaries:
    if any(values is not None and len(values) != 1 + PROJECTIONS for values in summaries.values()):
        raise ValueError("a summary has the wrong length")
    return {name: values and list(map(float, values)) for name, values in summaries.items()}
