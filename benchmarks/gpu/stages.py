"""Runs each stage of the check in a process of its own, under a time limit."""

import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from csrc.build import ROOT

_REQUIRED = {"fusezoo", "tests", "benchmarks", "csrc", "torch", "numpy", "pytest"}


def is_optional(module: str) -> bool:
    """A GPU machine is assumed to have torch, NumPy and pytest. What wants more is skipped."""
    return module.partition(".")[0] not in _REQUIRED


@dataclass(frozen=True)
class Outcome:
    stage: str
    status: Literal["passed", "failed", "out of time", "not run", "unfinished"]
    seconds: float = 0.0
    notes: Sequence[str] = ()


def run_stage(
    stage: str, command: Sequence[str], log: Path, seconds: float, env: Mapping[str, str] = {}
) -> Outcome:
    if seconds <= 0:
        return Outcome(stage, "out of time")
    print(f"{stage} (up to {seconds:.0f} s, log in {log})", flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    started = time.monotonic()
    with log.open("a") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **env},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            return Outcome(stage, "out of time", seconds, [f"see {log.name}"])
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it started
                process.wait()
    elapsed = time.monotonic() - started
    if process.returncode:
        last = log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
        note = f"exit status {process.returncode}: {log.name} ends with `{last}`"
        return Outcome(stage, "failed", elapsed, [note])
    return Outcome(stage, "passed", elapsed)


def with_test_results(outcome: Outcome, junit: Path) -> Outcome:
    """Adds pytest's counts and its reasons for skipping. A run that passes no test has failed."""
    if not junit.exists():
        return outcome if outcome.status != "passed" else replace(outcome, status="failed")
    passed, failed, excused = 0, [], 0
    skipped: Counter[str] = Counter()
    for case in ElementTree.parse(junit).iter("testcase"):
        problem = next((part for part in case if part.tag in ("failure", "error")), None)
        if problem is not None:
            missing = re.findall(r"No module named '(\w+)", problem.text or "")
            if missing and is_optional(missing[-1]):
                what = "test" if case.get("classname") else "test file"
                skipped[f"{what}(s) that need {missing[-1]}"] += 1
                excused += 1
            else:
                failed.append(f"FAILED {case.get('classname')}.{case.get('name')}")
        elif (skip := case.find("skipped")) is not None:
            skipped[f"test(s): {skip.get('message')}"] += 1
        else:
            passed += 1
    notes = [
        f"{passed} passed, {len(failed)} failed",
        *(f"skipped {count} {reason}" for reason, count in sorted(skipped.items())),
        *failed,
    ]
    # A missing package excuses pytest's exit status 1, and no other.
    forgiven = excused and any(note.startswith("exit status 1:") for note in outcome.notes)
    if passed and not failed and (outcome.status == "passed" or forgiven):
        return replace(outcome, status="passed", notes=notes)
    return replace(outcome, status="failed", notes=[*notes, *outcome.notes])
