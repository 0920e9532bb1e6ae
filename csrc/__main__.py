"""`python -m csrc` builds, in place, each library that this machine calls for."""

import os
import sys
from pathlib import Path

from csrc import build, build_cuda


def build_libraries(output_dir: Path) -> None:
    """Exits with the compiler's message on a failure."""
    try:
        with_cuda = build_cuda.wanted()
        print("fusezoo: building the CPU kernels", file=sys.stderr)
        build.build(output_dir)
    except build.BuildError as failure:
        sys.exit(str(failure))
    if not with_cuda:
        return
    forced = os.environ.get("FUSEZOO_CUDA")
    try:
        if not forced:
            build_cuda.check_driver()
        print("fusezoo: building the CUDA kernels (FUSEZOO_CUDA=0 skips them)", file=sys.stderr)
        build_cuda.build(output_dir)
    except build.BuildError as failure:
        if forced:
            sys.exit(str(failure))
        # Nobody asked for them, and the first CUDA tensor will bring a warning.
        print(f"fusezoo: going on without CUDA kernels: {failure}", file=sys.stderr)


if __name__ == "__main__":
    build_libraries(build.ROOT / "ops")
