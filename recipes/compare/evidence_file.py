"""The format of a run's `evidence.jsonl`, which `RunEvidence` writes: one JSON object a line.

    {"step": 0, "format_version": 1, "precision": "32-true", "weights": {name: summary}}
    {"step": 1, "batch": digest, "masks": digest or null, "gradients": {name: summary}}
    {"step": 2, "batch": digest, "masks": digest or null}

A summary is a tensor's norm and then a few fixed random projections of it, scaled so that the
distance between two tensors' projections estimates the distance between the tensors. It is null
for a tensor that is not finite.
"""

import json
from pathlib import Path
from typing import Any

FILE_NAME = "evidence.jsonl"
FORMAT_VERSION = 1

Summaries = dict[str, list[float] | None]


def read_records(path: Path) -> list[dict[str, Any]]:
    """The complete lines of the file; a killed run may leave a torn one at the end."""
    *complete_lines, _ = path.read_bytes().split(b"\n")
    return [json.loads(line) for line in complete_lines if line.strip()]
