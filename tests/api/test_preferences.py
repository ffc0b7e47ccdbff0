"""The default plan may pass over a back end for speed. An explicit plan never does."""

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit import JitBackend, rules
from support import jit, oracle
from support.networks import Network

pytestmark = jit.needs_jit


@pytest.fixture(autouse=True)
def jit_leads(monkeypatch):
    monkeypatch.setattr(JitBackend, "speedups", lambda self: {})


def places(model, **settings):
    return [node.backend or node.status for node in litelower.inspect(model, **settings).nodes]


def test_a_small_leftover_goes_to_the_host_with_a_note():
    b = litelower.Builder()
    b.node("CUMSUM", [b.input([5]), b.input([], "int32")], [b.output([5])], "CumsumOptions")
    (node,) = litelower.inspect(b.build()).nodes
    assert node.status == "unsupported"
    assert "faster-elsewhere" in (finding.code for finding in node.diagnostics)
    assert places(b.build(), fallback=False) == ["numpy"]
    assert places(b.build(), backends=["jit", "xnnpack", "numpy"]) == ["numpy"]
    (sums,) = litelower.load(b.build())(np.ones(5, np.float32), np.int32(0))
    assert sums.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("channels", "middle"), [(2, "xnnpack"), (128, "jit")])
def test_only_a_sliver_joins_its_neighbours(channels, middle, monkeypatch):
    monkeypatch.delitem(rules.base._RULES, "LOGISTIC")
    net = Network(0, "float32", (1, 16, 16, channels))
    net.finish(net.logistic(net.conv(net.logistic(net.input), channels, 3)))
    model, calls = net.b.build(), [[net.data()]]
    assert places(model) == ["xnnpack", middle, "xnnpack"]
    assert places(model, backends=["jit", "xnnpack"]) == ["xnnpack", "jit", "xnnpack"]
    ((actual,),) = oracle.run_litelower(model, calls)
    oracle.assert_matches(actual, oracle.run_litert(model, calls)[0][0])
