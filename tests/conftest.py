import importlib.util
import os
from pathlib import Path

import pytest
import torch

from fusezoo.ops._core import native
from tests.backends import Backend, backend_names

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "fusezoo",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=30,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("fusezoo")


def pytest_addoption(parser):
    parser.addoption("--emulator", action="store_true", help="run the CUDA kernels on the CPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, so only `make gpu-check` runs it")
    if config.getoption("--emulator"):
        from tests import emulator

        native.load("emulator", emulator.load())
        config.pluginmanager.import_plugin("tests.emulator.plugin")


def pytest_generate_tests(metafunc):
    names = backend_names(metafunc.config.getoption("--emulator"))
    if "kernel_backend" in metafunc.fixturenames:
        names.remove("reference")
    if "backend" in metafunc.fixturenames:
        marked = [
            pytest.param(name, marks=() if name == "reference" else pytest.mark.kernel)
            for name in names
        ]
        metafunc.parametrize("backend", marked, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value == "cuda" for value in parameters):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def backend(request):
    """Runs a test on every backend here. Put its tensors on `backend.device`."""
    chosen = Backend(request.param)
    op = request.node.callspec.params.get("op")
    if hasattr(op, "runs_on") and not op.runs_on(chosen.name):
        pytest.skip("torch's own op serves a GPU")
    with chosen.in_force():
        yield chosen


@pytest.fixture
def kernel_backend(backend):
    """As `backend`, without the reference."""
    return backend


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def data_file():
    """Finds third-party data, which the repository does not carry, in $FUSEZOO_TEST_DATA."""

    def find(name):
        folder = os.environ.get("FUSEZOO_TEST_DATA")
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"{name} is not in $FUSEZOO_TEST_DATA")
        return Path(folder) / name

    return find
