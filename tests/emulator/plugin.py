"""What `pytest --emulator` adds: an order for each test, fault reports, and kernel coverage."""

import zlib

import pytest

from tests.emulator import library
from tests.emulator.coverage import unreached

_from_workers = []
_gaps = []


@pytest.fixture(autouse=True)
def _ordered_and_faultless(request):
    """A test meets the same orders however it is run, and cannot hide a fault by catching it."""
    library().seed(zlib.crc32(request.node.nodeid.encode()))
    yield
    if fault := library().take_fault():
        pytest.fail(fault, pytrace=False)


def _is_whole_suite(config):
    return config.args_source != pytest.Config.ArgsSource.ARGS and not config.option.keyword


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _from_workers.append(getattr(node, "workeroutput", {}).get("widest_blocks", {}))


def pytest_sessionfinish(session):
    own = library().widest_blocks()
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["widest_blocks"] = own
        return
    widest = {kernel: max(each.get(kernel, 0) for each in [own, *_from_workers]) for kernel in own}
    _gaps.extend(unreached(widest, library().thread_bounds()))
    if _gaps and _is_whole_suite(session.config) and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    total = len(library().thread_bounds())
    terminalreporter.section(f"emulator: {total} kernels, {len(_gaps)} gaps", red=bool(_gaps))
    if _is_whole_suite(config) or config.option.verbose > 0:
        for gap in _gaps:
            terminalreporter.line(gap)
