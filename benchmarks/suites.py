"""Finds the suites: any module of this folder that has `cases` is one."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.case import Case

SUITES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if re.search(r"^(def )?cases\b", path.read_text(), re.MULTILINE)
)


def cases_of(suite: str, device: torch.device, quick: bool) -> Iterator[Case]:
    yield from importlib.import_module(f"benchmarks.{suite}").cases(device, quick)
