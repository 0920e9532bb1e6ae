"""The `fusezoo-compare` program."""

import argparse
import io
import json
import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from fusezoo._atomic import replacing
from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.judge.ranking import Ranking, rank_runs
from fusezoo.compare.judge.study import Study, study_runs
from fusezoo.compare.readers.runs import load_runs
from fusezoo.compare.readers.settings import precision_named
from fusezoo.compare.report import summary
from fusezoo.compare.report.page import as_html


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        outcome = _examine(options)
        written = _write_reports(outcome, options.out)
    except UnusableInput as error:
        print(summary.printable(f"fusezoo-compare: {error}"), file=sys.stderr)
        return 2
    print(summary.printable(f"Wrote {', '.join(map(str, written))}"), end="\n\n")
    print(summary.as_text(outcome))
    return 0 if isinstance(outcome, Ranking) or outcome.verdict == "agree" else 1


def _examine(options: argparse.Namespace) -> Study | Ranking:
    runs, left_out = load_runs(options.runs, options.metric, options.precision, options.rank)
    outcome: Study | Ranking
    if options.rank:
        outcome = rank_runs(runs, by_main_metric=options.metric is not None)
    else:
        metric = ["--metric", options.metric] if options.metric else []
        command = shlex.join(["fusezoo-compare", *map(str, options.runs), *metric])
        outcome = study_runs(runs, options.tolerance, command)
    outcome.warnings += left_out
    return outcome


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fusezoo-compare",
        description="Says whether training runs agree. The first run is the baseline.",
        epilog="Exit status: 0 if the runs agree or were ranked, 1 if they disagree or it is "
        "undecidable, 2 if the input is unusable.",
    )
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run's folder, a folder of runs, or a log: CSV, JSON lines, "
        "trainer_state.json or TensorBoard events",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("comparison"),
        metavar="DIR",
        help="where to write compare.png, .html and .json (default: %(default)s)",
    )
    parser.add_argument("--metric", metavar="COLUMN", help="default: every loss that they share")
    parser.add_argument(
        "--tolerance",
        type=tolerance,
        help="how far paired curves may differ (default: rounding noise for their precision)",
    )
    parser.add_argument(
        "--precision",
        type=precision,
        metavar="P",
        help="of runs that do not state theirs: fp64, fp32 (the default), fp16 or bf16",
    )
    parser.add_argument(
        "--rank",
        action="store_true",
        help="for runs that differ on purpose: order them by final validation (else training) loss",
    )
    return parser


def precision(text: str) -> str:
    if (name := precision_named(text)) is None:
        raise argparse.ArgumentTypeError(f"expected fp64, fp32, fp16 or bf16, got {text}")
    return name


def tolerance(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number, 0 or more, got {text}")
    return value


def _write_reports(outcome: Study | Ranking, folder: Path) -> list[Path]:
    # Only now, so that --help and errors do not wait for matplotlib.
    from fusezoo.compare.report.plot import as_png

    png = as_png(outcome)
    files = {
        folder / "compare.png": png,
        folder / "compare.html": as_html(outcome, png).encode(),
        folder / "compare.json": json.dumps(summary.as_json(outcome), indent=2).encode() + b"\n",
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            with replacing(path) as file:
                file.write(content)
    except OSError as error:
        raise UnusableInput(f"cannot write to {folder}: {error.strerror}") from None
    return list(files)
