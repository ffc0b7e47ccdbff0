"""Each fault gets its code at its node, once, in words that are kept as a snapshot."""

import importlib
import pkgutil
from contextlib import suppress

import pytest

from litelower_models.diagnostics import CODES
from support.faults import rows
from support.snapshots import TextFile


@pytest.mark.parametrize("name", rows())
def test_fault(name, snapshot):
    row = rows()[name]
    found = row.diagnostics()
    places = [(d.subgraph or 0, d.node) for d in found if d.code == row.code]
    assert (row.subgraph, row.node) in places, "\n".join(map(str, found))
    errors = [d for d in found if d.severity == "error"]
    assert len(errors) <= 1, "one fault gives one error:\n" + "\n".join(map(str, errors))
    text = "".join(f"{d}\n" for d in found if d.code == row.code or d in errors)
    assert text == snapshot.use_extension(TextFile)


def test_every_code_has_a_row():
    for package in map(importlib.import_module, ["litelower", "litelower_lowering"]):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__"):
                with suppress(ModuleNotFoundError):  # it needs an extra that is not installed
                    importlib.import_module(module.name)
    assert sorted(set(CODES) - {row.code for row in rows().values()}) == []
