"""Maps the root folders into the package, and builds the native libraries with it."""

from setuptools import find_packages, setup

FOLDERS = ["ops", "layers", "optim", "autograd", "recipes", "configs"]
SUBPACKAGES = find_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])

setup(
    packages=["fusezoo", *(f"fusezoo.{name}" for name in SUBPACKAGES)],
    package_dir={"": "src", **{f"fusezoo.{folder}": folder for folder in FOLDERS}},
)
