"""Checks each op's answer on the CPU, then times it beside its peers, as it does whole steps."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.measure import measure, summarize
from benchmarks.scaling import measure_scaling
from benchmarks.steps.__main__ import main as time_steps
from benchmarks.suites import SUITES, cases_of
from benchmarks.timing import describe_setting, keep_freed_memory


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of: {', '.join(SUITES)}, scaling, steps")
    parser.add_argument("--quick", action="store_true", help="fewer shapes, and no scaling")
    parser.add_argument("--seconds", type=float, default=1.5, help="least timing of each case")
    parser.add_argument("--fresh-pages", action="store_true", help="leave the allocator as it is")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("reports"), help="for the JSON and plot")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*SUITES, "scaling", "steps"}:
        parser.error(f"no suite is called {', '.join(sorted(unknown))}")
    arguments.suites = arguments.suites or [*SUITES, *["scaling"] * (not arguments.quick), "steps"]
    return arguments


def main() -> None:
    arguments = _arguments()
    if "steps" in arguments.suites:  # first, as its processes would inherit the ban on huge pages
        quick = ["--only", "llama", "gpt2", "--no-compile", "--seconds=5"] * arguments.quick
        time_steps([f"--threads={arguments.threads}", f"--out={arguments.out}", *quick])
    if set(arguments.suites) != {"steps"}:
        _time_ops(arguments)


def _time_ops(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(arguments.threads)
    kept = not arguments.fresh_pages and keep_freed_memory()
    allocator = "freed memory kept" if kept else "default allocator"
    setting = f"{describe_setting(arguments.threads)}, {allocator}"
    print(f"{setting}\nMedians, with half the interquartile range.\n")
    device, results = torch.device("cpu"), []
    for suite in (name for name in arguments.suites if name in SUITES):
        for case in cases_of(suite, device, arguments.quick):
            results.append(measure(case, arguments.seconds, device))
            print(report.result_line(results[-1]), flush=True)
    summaries = summarize(results)
    arguments.out.mkdir(parents=True, exist_ok=True)
    if results:
        print(f"\n{report.summary_table(summaries)}")
        report.plot(results, summaries, setting, arguments.out / "bench.png")

    scaling = list(measure_scaling(arguments.seconds)) if "scaling" in arguments.suites else []
    if scaling:
        print(f"\n{report.scaling_table(scaling)}")

    document = {
        "setting": setting,
        "results": [{**asdict(result), "ratio": result.ratio()} for result in results],
        "summaries": [{**asdict(summary), "met": summary.met} for summary in summaries],
        "scaling": [asdict(row) for row in scaling],
    }
    (arguments.out / "bench.json").write_text(json.dumps(document, indent=1))
    print(f"\nThe results are in {arguments.out}/.")


if __name__ == "__main__":
    main()
