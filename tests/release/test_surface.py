"""A call or a config key that a release took is taken today, and means the same."""

import json
from importlib import import_module

import pytest

from fusezoo.recipes.train import compose
from tests.release import label, stored, surface, workloads


def breaks(before, now):
    """The parameters for which a call that fitted `before` could fail or change."""
    today = {name: (index, kind, default) for index, (name, kind, default) in enumerate(now)}
    faults = []
    for index, (name, kind, default) in enumerate(before):
        new_index, new_kind, new_default = today.pop(name, (None, None, None))
        if kind == "KEYWORD_ONLY":
            fits = new_kind in (kind, "POSITIONAL_OR_KEYWORD")
        else:
            fits = new_kind == kind and (new_index == index or kind == "VAR_KEYWORD")
        if not fits or default not in (None, new_default):
            faults.append(name)
    return faults + [
        name
        for name, (_, kind, default) in today.items()
        if default is None and not kind.startswith("VAR_")
    ]


@pytest.mark.parametrize(
    ("now", "faults"),
    [
        (lambda a=0, b=1, d=3, *, c=2, e=4: 0, []),
        (lambda a, d=3, b=1, *, c=2: 0, ["b"]),
        (lambda a, b=5, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b=1, *, d: 0, ["c", "d"]),
    ],
)
def test_the_check_sees_breaks(now, faults):
    assert breaks(surface.parameters(lambda a, b=1, *, c=2: 0), surface.parameters(now)) == faults


@pytest.mark.parametrize("path", stored("surface.json"), ids=label)
def test_signatures_only_grow(path):
    faults = {}
    for name, before in json.loads(path.read_text())["signatures"].items():
        owner, _, member = name.partition(":")
        module, _, attribute = owner.rpartition(".")
        value = getattr(import_module(module), attribute)
        value = getattr(value, member) if member else value
        if before is not None and (broken := breaks(before, surface.parameters(value))):
            faults[name] = broken
    assert faults == {}


@pytest.mark.parametrize("path", stored("surface.json"), ids=label)
def test_config_keys_stay(path):
    for choice, keys in json.loads(path.read_text())["config_keys"].items():
        assert set(keys) - set(workloads.leaves(compose(choice))) == set(), choice
