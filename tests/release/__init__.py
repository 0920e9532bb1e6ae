"""What each release stored, in a folder named after it, and the tests that it still opens."""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def stored(pattern):
    """The matching files of every release."""
    return [path for release in RELEASES for path in sorted(release.glob(pattern))]


def label(path):
    return path.relative_to(Path(__file__).parent).as_posix()
