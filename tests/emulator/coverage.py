"""Says which kernel instantiations and launch configurations no test reached."""

from collections.abc import Mapping

from tests.cuda.names import readable


def unreached(widest: Mapping[str, int], bounds: Mapping[str, int | None]) -> list[str]:
    """Instantiations that never ran, and launch bounds that no block of a template came up to."""
    names = dict(zip(widest, readable(list(widest)), strict=True))
    gaps = [f"{names[kernel]} never ran" for kernel, threads in widest.items() if not threads]
    families: dict[tuple[str, int], int] = {}
    for kernel, threads in widest.items():
        if threads and (bound := bounds[kernel]):
            family = (names[kernel].partition("<")[0], bound)
            families[family] = max(threads, families.get(family, 0))
    # Bounds are known only to the next power of two, and from one warp up.
    gaps += [
        f"{name} allows blocks of up to {bound} threads but never ran with over {threads}"
        for (name, bound), threads in families.items()
        if max(threads, 32) <= bound // 2
    ]
    return sorted(gaps)
