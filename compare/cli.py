"""The `fusezoo-compare` program."""

import argparse
import io
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from fusezoo._atomic import replacing
from fusezoo.compare.errors import UnusableInput
from fusezoo.compare.judge.study import Study, study_runs
from fusezoo.compare.readers.runs import load_runs
from fusezoo.compare.report import summary
from fusezoo.compare.report.page import as_html


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        study = study_runs(load_runs(options.runs, options.metric), options.tolerance)
        written = _write_reports(study, options.out)
    except UnusableInput as error:
        print(summary.printable(f"fusezoo-compare: {error}"), file=sys.stderr)
        return 2
    print(summary.printable(f"Wrote {', '.join(map(str, written))}"), end="\n\n")
    print(summary.as_text(study))
    return 0 if study.verdict == "agree" else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fusezoo-compare",
        description="Says whether training runs agree. The first run is the baseline.",
        epilog="Exit status: 0 if the runs agree, 1 if they disagree or it is undecidable, "
        "2 if the input is unusable.",
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run folder, sweep folder or CSV file"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("comparison"),
        metavar="DIR",
        help="where to write compare.png, .html and .json (default: %(default)s)",
    )
    parser.add_argument("--metric", metavar="COLUMN", help="default: the training loss")
    parser.add_argument(
        "--tolerance",
        type=tolerance,
        help="how far paired curves may differ (default: rounding noise for their precision)",
    )
    return parser


def tolerance(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number, 0 or more, got {text}")
    return value


def _write_reports(study: Study, folder: Path) -> list[Path]:
    # Only now, so that --help and errors do not wait for matplotlib.
    from fusezoo.compare.report.plot import as_png

    png = as_png(study)
    files = {
        folder / "compare.png": png,
        folder / "compare.html": as_html(study, png).encode(),
        folder / "compare.json": json.dumps(summary.as_json(study), indent=2).encode() + b"\n",
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            with replacing(path) as file:
                file.write(content)
    except OSError as error:
        raise UnusableInput(f"cannot write to {folder}: {error.strerror}") from None
    return list(files)
