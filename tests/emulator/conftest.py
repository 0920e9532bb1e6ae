import functools

import pytest

from tests.emulator import builder


@functools.cache
def _planted():
    return builder.build("planted", [builder.FOLDER / "planted"])


@pytest.fixture(params=[0, 1, 2], ids=["forward", "backward", "shuffled"])
def order(request, planted):
    """Call it to make the next launch run in this order."""
    return lambda: planted.seed(request.param)


@pytest.fixture
def planted():
    """The library behind `torch.ops.fusezoo_planted`, which has a runtime of its own."""
    return _planted()
