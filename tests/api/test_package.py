"""The package's public names, its catalogue of codes, and its extras."""

import sys

import pytest

import litelower
from support import small_models
from support.processes import run_python

EVERY_CODE = """
import importlib, pkgutil
from litelower.tools.catalogue import diagnostic_codes
from litelower_models.diagnostics import CODES

listed = set(diagnostic_codes())
for package in ("litelower", "litelower_lowering", "litelower_models"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
assert listed == set(CODES), set(CODES) - listed
"""


def test_every_public_name_resolves():
    assert {"load", "Builder"} <= set(litelower.__all__) <= set(dir(litelower))
    assert [getattr(litelower, name).__name__ for name in litelower.__all__] == litelower.__all__


def test_the_catalogue_has_every_code():
    run_python("-c", EVERY_CODE)


def test_only_the_page_needs_the_draw_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    report = litelower.inspect(small_models.dense())
    assert litelower.to_dot(report).startswith("digraph")
    with pytest.raises(ImportError, match=r"pip install 'litelower\[draw\]'"):
        litelower.to_html(report)
