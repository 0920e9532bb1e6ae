"""Times every op's benchmark cases, and stores each result as soon as it is known."""

import argparse
import gc
import json
import re
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch

from benchmarks import merged_adamw, merged_momentum
from benchmarks.case import GPU_DTYPES, Case
from benchmarks.gpu import steps
from benchmarks.gpu.peers import with_peers
from benchmarks.gpu.report import SPEED_FILE, WHOLE_STEP, write_report
from benchmarks.gpu.stages import is_optional
from benchmarks.gpu.timing import costs
from benchmarks.suites import SUITES, cases_of
from fusezoo import ops, optim

Record = dict[str, Any]

# On a GPU, products stay with torch.
_CPU_SUITES = ("linear",)


def _large_optimizer_cases(device: torch.device) -> Iterator[Case]:
    shapes = merged_momentum.gpt_shapes(24, 1024)
    contests = {"MergedMomentum": merged_momentum.contest, "MergedAdamW": merged_adamw.contest}
    for name, contest in contests.items():
        for dtype in GPU_DTYPES:
            for clip in (False, True):
                group = f"{name} {str(dtype).removeprefix('torch.')}{', clipping' * clip}"
                yield Case(group, "300M GPT", 1.0, partial(contest, shapes, dtype, clip, device))


def all_cases(device: torch.device) -> Iterator[Case]:
    quick = device.type != "cuda"
    if not quick:
        yield from _large_optimizer_cases(device)
    for suite in SUITES:
        if suite not in _CPU_SUITES:
            yield from cases_of(suite, device, quick)
    yield from steps.cases(device, quick)


def in_turns(cases: Iterable[Case]) -> list[Case]:
    """One case of each group, then the next, so that a lack of time leaves no op unmeasured."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.group, []).append(case)
    return [case for case in chain(*zip_longest(*groups.values())) if case]


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, by a copy that is too large for any cache."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / costs({"copy": lambda: target.copy_(source)}, device)["copy"].kernel


def record_of(case: Case, device: torch.device, in_time: bool, without: Iterable[str]) -> Record:
    notes: list[str] = []
    record = {"group": case.group, "label": case.label, "notes": notes}
    if not in_time:
        return record | {"skipped": "out of time"}
    try:
        torch.manual_seed(0)
        contest = with_peers(case.group.split()[0], case.build(), notes)
        contest.check()
        found = costs({k: run for k, run in contest.runs.items() if k not in without}, device)
    except torch.OutOfMemoryError:
        return record | {"skipped": "out of memory"}
    except Exception as error:  # a wrong answer, say; the other cases still have news to give
        if isinstance(error, ModuleNotFoundError) and is_optional(error.name or ""):
            return record | {"skipped": f"they need {error.name}"}
        traceback.print_exc()
        return record | {"error": repr(error)[:200]}
    measured = {name: asdict(cost) for name, cost in found.items()}
    return record | {"costs": measured, "bytes": contest.bytes_moved}


def without_a_row(records: Iterable[Record]) -> list[str]:
    """The public ops and optimizers, and the whole step, that no measured group is named after."""

    def plain(name: str) -> str:
        return name.split()[0].replace("_", "").lower()

    measured = {plain(record["group"]) for record in records if "costs" in record}
    return [n for n in (*ops.__all__, *optim.__all__, WHOLE_STEP) if plain(n) not in measured]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, required=True, help="start no case after this")
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--cases", default="")
    parser.add_argument("--without", action="append", default=[])
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    cases = all_cases(options.device)
    chosen = [each for each in cases if re.search(options.cases, f"{each.group} {each.label}")]
    if not chosen:
        sys.exit(f"no case matches {options.cases!r}")
    records = []
    with (options.folder / SPEED_FILE).open("w", buffering=1) as output:
        output.write(json.dumps({"copy_bandwidth": copy_bandwidth(options.device)}) + "\n")
        for case in in_turns(chosen):
            in_time = time.monotonic() < deadline
            records.append(record_of(case, options.device, in_time, options.without))
            output.write(json.dumps(records[-1]) + "\n")
            write_report(options.folder)
            if case.group == WHOLE_STEP:
                gc.collect()  # a model and its optimizer can outlive their case in a cycle
    if not options.cases and (missing := without_a_row(records)):
        sys.exit(f"nothing was measured of {', '.join(missing)}")
    return int(any("error" in record for record in records))


if __name__ == "__main__":
    sys.exit(main())
