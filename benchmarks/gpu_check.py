"""Builds, tests and measures fusezoo on this machine's GPU, offline, and writes a report."""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.gpu.report import SPEED_FILE, describe_machine, store_outcome, write_report
from benchmarks.gpu.stages import Outcome, run_stage, with_test_results
from csrc import build_cuda
from csrc.build import ROOT

# In order, each with its weight in sharing out the time that is left.
_STAGES = {"build": 6, "tests": 3, "sanitize": 2, "speed": 4}
_SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
_SANITIZED_TESTS = (
    "tests/cuda/test_steps.py",
    "tests/cuda/test_rows.py::test_rows_for_the_slow_path_among_ordinary_ones",
)
_MOST_TEST_PROCESSES = 8


class Check:
    """One method for each of the stages. A stage has one log, and stores its outcome at once."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._folder = options, options.out.resolve()
        self._machine = describe_machine(options.rehearse)
        self._log, self._stage_end = Path(), 0.0
        self.outcomes: list[Outcome] = []

    def run(self, stages: Sequence[str]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + 60 * self._options.minutes
        for index, stage in enumerate(stages):
            share = _STAGES[stage] / sum(_STAGES[later] for later in stages[index:])
            self._stage_end = time.monotonic() + share * (deadline - time.monotonic())
            self._log = self._folder / f"{stage}.log"
            self._log.unlink(missing_ok=True)
            getattr(self, stage)()
            if stage == "build" and self.outcomes[-1].status != "passed":
                return

    def _note(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        store_outcome(self._folder, self._machine, outcome)

    def _run(self, name: str, command: Sequence[str], env: Mapping[str, str] = {}) -> Outcome:
        store_outcome(self._folder, self._machine, Outcome(name, "unfinished"))
        return run_stage(name, command, self._log, self._stage_end - time.monotonic(), env)

    def _pytest(
        self,
        name: str,
        arguments: Sequence[str],
        wrapper: Sequence[str] = (),
        env: Mapping[str, str] = {},
    ) -> None:
        command = [*wrapper, sys.executable, "-m", "pytest", *arguments, "-v"]
        command += ["--emulator", "-m", "kernel"] if self._options.rehearse else ["-m", "gpu"]
        command += ["-k", self._options.only, "--ignore=tests/emulator"]
        command += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
        if importlib.util.find_spec("hypothesis") is None:
            command += ["-p", "benchmarks.gpu.without_hypothesis"]
        # Whatever plugins this Python has are not ours, and a broken one would stop every test.
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **env}
        with tempfile.TemporaryDirectory() as scratch:
            junit = Path(scratch, "junit.xml")
            outcome = self._run(name, [*command, f"--junitxml={junit}"], env)
            self._note(with_test_results(outcome, junit))

    def build(self) -> None:
        # For this GPU alone: a list set for a whole image would take the time of every other stage.
        architectures = "9.0" if self._options.rehearse else "native"
        env = {"FUSEZOO_CUDA": "1", "TORCH_CUDA_ARCH_LIST": architectures}
        self._note(self._run("build", [sys.executable, "-m", "csrc"], env))

    def tests(self) -> None:
        arguments = ["tests"]
        if importlib.util.find_spec("xdist"):
            # By file, so that the tests of huge tensors take turns.
            processes = min(os.cpu_count() or 1, _MOST_TEST_PROCESSES)
            arguments += ["-p", "xdist.plugin", f"--numprocesses={processes}", "--dist=loadfile"]
        self._pytest("tests", arguments, env={"OMP_NUM_THREADS": "2"})

    def sanitize(self) -> None:
        sanitizer = _find_sanitizer()
        if sanitizer is None or self._options.rehearse:
            cause = "there is no GPU" if self._options.rehearse else "it is not installed"
            self._note(Outcome("compute-sanitizer", "not run", notes=[cause]))
            return
        for tool in _SANITIZER_TOOLS:
            wrapper = [sanitizer, f"--tool={tool}", "--error-exitcode=9"]
            wrapper += ["--kernel-name", "kns=fusezoo"]
            # Or an access just past a tensor would still land in the allocator's block.
            env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            self._pytest(tool, _SANITIZED_TESTS, wrapper, env)

    def speed(self) -> None:
        options = self._options
        (self._folder / SPEED_FILE).unlink(missing_ok=True)
        # It is told to finish somewhat before it would be stopped.
        seconds = 0.85 * (self._stage_end - time.monotonic())
        command = [sys.executable, "-m", "benchmarks.gpu.speed", str(self._folder)]
        command += [f"--seconds={seconds:.0f}", f"--device={'cpu' if options.rehearse else 'cuda'}"]
        command += [f"--cases={options.cases}", *(["--without=compile"] * options.no_compile)]
        self._note(self._run("speed", command))


def _find_sanitizer() -> str | None:
    nvcc = build_cuda.find_nvcc()
    folders = [*([str(nvcc.resolve().parent)] if nvcc else []), os.environ.get("PATH", "")]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def _obstacle(stages: Sequence[str], options: argparse.Namespace) -> str | None:
    if unknown := set(options.stages) - set(_STAGES):
        return f"no stage is called {', '.join(sorted(unknown))}: choose from {', '.join(_STAGES)}"
    try:
        re.compile(options.cases)
    except re.error as error:
        return f"--cases must be a regular expression: {error}"
    if {"tests", "sanitize"} & set(stages) and importlib.util.find_spec("pytest") is None:
        return f"{sys.executable} has no pytest"
    if "build" in stages and build_cuda.find_nvcc() is None:
        return "nvcc was not found: put it on PATH, or set CUDA_HOME"
    if os.environ.get("FUSEZOO_BACKEND") == "reference":
        return "FUSEZOO_BACKEND=reference turns the kernels off: unset it"
    if not (options.rehearse or torch.cuda.is_available()):
        return (
            f"torch {torch.__version__} sees no GPU. Without one, `make test-cuda` emulates the "
            "kernels, and --rehearse tries this script"
        )
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of: {', '.join(_STAGES)}; by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "reports/gpu-check", metavar="DIR")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all stages")
    parser.add_argument("--only", default="", metavar="EXPRESSION", help="choose tests, as -k does")
    parser.add_argument("--cases", default="", metavar="REGEX", help="choose the cases to time")
    parser.add_argument("--no-compile", action="store_true", help="do not time torch.compile")
    parser.add_argument(
        "--rehearse", action="store_true", help="no GPU: emulate the tests, and time the CPU"
    )
    options = parser.parse_args(arguments)
    stages = [stage for stage in _STAGES if stage in options.stages or not options.stages]
    if obstacle := _obstacle(stages, options):
        parser.exit(2, f"gpu-check: {obstacle}\n")

    check = Check(options)
    check.run(stages)
    report = write_report(options.out)
    print(f"\n{report.read_text('utf-8')}\nWritten to {report}")
    return int(any(each.status not in ("passed", "not run") for each in check.outcomes))


if __name__ == "__main__":
    # A stage has its own process group, so this process must live to stop it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("gpu-check: interrupted. The report has what was done")
