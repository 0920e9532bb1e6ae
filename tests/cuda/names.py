"""Short names for kernel symbols."""

import re

from csrc.build import run


def readable(mangled: list[str]) -> list[str]:
    names = run(["c++filt", "--no-params", *mangled]).splitlines() if mangled else []
    return [re.sub(r"(fusezoo|cuda|\(anonymous namespace\))::", "", name) for name in names]
