"""Maps the root folders into the package, and builds the native libraries with it."""

import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from csrc.__main__ import build_libraries
from csrc.find_torch import REQUIREMENT, find_torch

FOLDERS = ["ops", "layers", "optim", "autograd", "compare", "recipes", "configs"]
SUBPACKAGES = find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildLibraries(build_ext):
    def run(self) -> None:
        in_place = self.editable_mode or self.inplace
        build_libraries(Path("ops") if in_place else Path(self.build_lib, "fusezoo", "ops"))


class AnyPythonWheel(bdist_wheel):
    """The libraries use no Python C API, so one wheel serves every Python on its platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=["fusezoo", *(f"fusezoo.{name}" for name in SUBPACKAGES)],
    package_dir={"": "src", **{f"fusezoo.{folder}": folder for folder in FOLDERS}},
    # pip would fetch a second torch for the build, if pyproject.toml asked for one.
    setup_requires=[] if find_torch() else [REQUIREMENT],
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
