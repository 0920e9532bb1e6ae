"""Times whole training steps: forward, loss, backward and optimizer.

fusezoo is `swap(loss=True)` with MergedAdamW, and stock has torch's fused AdamW. Memory is the peak
that a step allocates beyond weights and optimizer state.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.steps import report
from benchmarks.steps.contender import COMPILED, OURS, OURS_ON_MKL, STOCK, Setup
from benchmarks.steps.contest import contest
from benchmarks.steps.models import HEAD_SIZE, MODELS
from benchmarks.timing import describe_setting
from fusezoo.ops._matmul import choice


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    add, defaults = parser.add_argument, [name for name in MODELS if MODELS[name].is_default]
    add(
        "--only",
        nargs="+",
        choices=MODELS,
        default=defaults,
        metavar="MODEL",
        help="of: %(choices)s",
    )
    add("--width", type=int, default=384, help="of the models that have no size of their own")
    add("--seconds", type=float, default=15, help="least timing of each model")
    add("--threads", type=int, default=2)
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--no-onednn", action="store_true", help="torch.backends.mkldnn.enabled = False, for all")
    add("--profile", action="store_true", help="list each contender's time by op")
    add(
        "--prepare", action="store_true", help="check, and fill torch.compile's cache; time nothing"
    )
    add("--pause", action="store_true", help="wait for Enter before each model is timed")
    add("--out", type=Path, default=Path("reports"), help="for steps.json and steps.png")
    arguments = parser.parse_args(argv)
    if arguments.width <= 0 or arguments.width % HEAD_SIZE:
        parser.error(f"--width must be a positive multiple of {HEAD_SIZE}, got {arguments.width}")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _arguments(argv)
    onednn = not arguments.no_onednn
    contenders = [STOCK, *[COMPILED] * (not arguments.no_compile), OURS]
    if onednn and choice.prefers_onednn():
        contenders.append(OURS_ON_MKL)  # which tells the gain of fusion from that of the library
    setting = f"{describe_setting(arguments.threads)}, width {arguments.width}"
    setting += "" if onednn else ", oneDNN off"

    def goes_on() -> bool:
        if arguments.pause:
            input("Ready: press Enter to time.\n")
        return not arguments.prepare

    print(f"{setting}\nMedians, with half the interquartile range.\n\n{report.HEADER}", flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = report.load(arguments.out / "steps.json", setting)
    for model in arguments.only:
        setups = [Setup(model, c, arguments.width, arguments.threads, onednn) for c in contenders]
        if figures := contest(setups, arguments.seconds, arguments.profile, goes_on):
            results[model] = figures
            print(*report.lines(model, figures, arguments.profile), sep="\n", flush=True)
            report.save(arguments.out / "steps.json", setting, results)
    if results and not arguments.prepare:
        report.plot(arguments.out / "steps.png", setting, results)
        print(f"\nThe results are in {arguments.out}/.")


if __name__ == "__main__":
    main()
