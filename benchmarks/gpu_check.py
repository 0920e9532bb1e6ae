"""Builds, tests and measures fusezoo on this machine's GPU, offline, and writes a report."""

import argparse
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.gpu.report import write_report
from benchmarks.gpu.stages import Outcome, run_stage, with_test_results
from csrc import build_cuda
from csrc.build import ROOT

_SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")


class Check:
    """The stages share one deadline. Each takes at most its share of the time that is left."""

    def __init__(self, folder: Path, seconds: float, rehearse: bool, only: str | None) -> None:
        self.folder, self.rehearse = folder, rehearse
        self.outcomes: list[Outcome] = []
        self._deadline = time.monotonic() + seconds
        backend = "emulator" if rehearse else "cuda and not baseline and not avx"
        self._selection = f"({backend}) and ({only})" if only else backend

    def _run(
        self, stage: str, command: Sequence[str], share: float, env: Mapping[str, str] = {}
    ) -> Outcome:
        seconds = share * (self._deadline - time.monotonic())
        return run_stage(stage, command, self.folder / f"{stage}.log", seconds, env)

    def _pytest(
        self,
        stage: str,
        target: str,
        share: float,
        wrapper: Sequence[str] = (),
        env: Mapping[str, str] = {},
    ) -> None:
        junit = self.folder / f"{stage}.xml"
        junit.unlink(missing_ok=True)
        command = [*wrapper, sys.executable, "-m", "pytest", target, "-v", f"--junitxml={junit}"]
        command += ["-m", "kernel", "-k", self._selection, "--ignore=tests/emulator"]
        command += ["--continue-on-collection-errors", *(["--emulator"] if self.rehearse else [])]
        if importlib.util.find_spec("hypothesis") is None:
            command += ["-p", "benchmarks.gpu.without_hypothesis"]
        self.outcomes.append(with_test_results(self._run(stage, command, share, env), junit))

    def build(self) -> bool:
        # For this GPU alone: a list set for a whole image would take the time of every other stage.
        env = {"TORCH_CUDA_ARCH_LIST": "9.0" if self.rehearse else "native"}
        for stage, module in (("build-cpu", "csrc.build"), ("build-cuda", "csrc.build_cuda")):
            self.outcomes.append(self._run(stage, [sys.executable, "-m", module], 1, env))
            if self.outcomes[-1].status != "passed":
                return False
        return True

    def test(self) -> None:
        self._pytest("tests", "tests", share=0.6)

    def sanitize(self) -> None:
        sanitizer = _find_sanitizer()
        if sanitizer is None or self.rehearse:
            cause = "there is no GPU" if self.rehearse else "it is not installed"
            self.outcomes.append(Outcome("compute-sanitizer", "not run", notes=[cause]))
            return
        for tool in _SANITIZER_TOOLS:
            wrapper = [sanitizer, f"--tool={tool}", "--error-exitcode=9"]
            wrapper += ["--kernel-name", "kns=fusezoo"]
            # Or an access just past a tensor would still land in the allocator's block.
            env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            self._pytest(tool, "tests/cuda/test_steps.py", 0.25, wrapper, env)

    def measure(self) -> None:
        # It is told to finish somewhat before it would be stopped.
        seconds = 0.8 * (self._deadline - time.monotonic())
        command = [sys.executable, "-m", "benchmarks.gpu.speed", str(self.folder / "speed.jsonl")]
        command += [f"--seconds={seconds:.0f}", f"--device={'cpu' if self.rehearse else 'cuda'}"]
        self.outcomes.append(self._run("speed", command, 1))


def _find_sanitizer() -> str | None:
    nvcc = build_cuda.find_nvcc()
    folders = [*([str(nvcc.resolve().parent)] if nvcc else []), os.environ.get("PATH", "")]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def _obstacle(rehearse: bool) -> str | None:
    if importlib.util.find_spec("pytest") is None:
        return f"{sys.executable} has no pytest"
    if build_cuda.find_nvcc() is None:
        return "nvcc was not found: put it on PATH, or set CUDA_HOME"
    if os.environ.get("FUSEZOO_BACKEND") == "reference":
        return "FUSEZOO_BACKEND=reference turns the kernels off: unset it"
    if not (rehearse or torch.cuda.is_available()):
        return (
            f"torch {torch.__version__} sees no GPU. Without one, `make test-cuda` emulates the "
            "kernels, and --rehearse tries this script"
        )
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "reports/gpu-check", metavar="DIR")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all stages")
    parser.add_argument("--only", metavar="EXPRESSION", help="choose tests, as pytest's -k does")
    parser.add_argument(
        "--rehearse", action="store_true", help="no GPU: emulate the tests, and time the CPU"
    )
    options = parser.parse_args(arguments)
    if obstacle := _obstacle(options.rehearse):
        parser.exit(2, f"gpu-check: {obstacle}\n")

    folder = options.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "speed.jsonl").unlink(missing_ok=True)
    check = Check(folder, 60 * options.minutes, options.rehearse, options.only)
    try:
        if check.build():
            check.test()
            check.sanitize()
            check.measure()
    except KeyboardInterrupt:
        check.outcomes.append(Outcome("the rest", "failed", notes=["interrupted"]))
    report = write_report(folder, check.outcomes, options.rehearse)
    print(f"\n{report.read_text()}\nWritten to {report}")
    return int(any(each.status not in ("passed", "not run") for each in check.outcomes))


if __name__ == "__main__":
    sys.exit(main())
