"""Times every op's benchmark cases, and appends each result to a file as soon as it is known."""

import argparse
import importlib
import json
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch

from benchmarks.case import Case, Contest, RowOp
from benchmarks.gpu.peers import with_peers
from benchmarks.measure import LIMIT, measure
from benchmarks.timing import interleaved
from csrc.build import ROOT

_SECONDS_A_CASE = 0.4


def _all_cases(device: torch.device) -> Iterator[Case]:
    quick = device.type != "cuda"
    for path in sorted(ROOT.glob("benchmarks/[a-z]*.py")):
        if not (ROOT / "ops" / path.name).exists():
            continue
        module = importlib.import_module(f"benchmarks.{path.stem}")
        row_ops = [value for value in vars(module).values() if isinstance(value, RowOp)]
        for op in row_ops:
            level = dict.fromkeys((torch.bfloat16, torch.float32), 1.0)
            yield from replace(op, targets=level).cases(device, quick)
        if not row_ops:
            yield from module.cases(device, quick)


def in_turns(cases: Iterator[Case]) -> list[Case]:
    """One case of each group, then the next, so that a lack of time leaves no op unmeasured."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.group, []).append(case)
    return [case for case in chain(*zip_longest(*groups.values())) if case]


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, by a copy that is too large for any cache."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    timing = interleaved({"copy": lambda: target.copy_(source)}, _SECONDS_A_CASE, device)["copy"]
    return 2 * source.nbytes / timing.median


def record_of(case: Case, device: torch.device, in_time: bool) -> dict[str, Any]:
    notes: list[str] = []
    record = {"group": case.group, "label": case.label, "notes": notes}
    if not in_time:
        return record | {"skipped": "out of time"}

    def build() -> Contest:
        return with_peers(case.group.split()[0], case.build(), notes)

    try:
        result = measure(replace(case, build=build), _SECONDS_A_CASE, device)
    except torch.OutOfMemoryError:
        return record | {"skipped": "out of memory"}
    except Exception as error:  # a wrong answer, say; the other cases still have news to give
        traceback.print_exc()
        return record | {"error": repr(error)[:200]}
    seconds = {name: timing.median for name, timing in result.timings.items() if name != LIMIT}
    return record | {"seconds": seconds, "bytes": result.bytes_moved}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, required=True, help="start no case after this")
    parser.add_argument("--device", type=torch.device, required=True)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    failed = False
    with options.output.open("w", buffering=1) as output:
        output.write(json.dumps({"copy_bandwidth": copy_bandwidth(options.device)}) + "\n")
        for case in in_turns(_all_cases(options.device)):
            record = record_of(case, options.device, time.monotonic() < deadline)
            output.write(json.dumps(record) + "\n")
            failed |= "error" in record
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
