"""The first load on a processor that the project has not measured."""

from dataclasses import replace

import pytest

import litelower
from litelower.runtime import trial
from litelower_lowering.backends import jit as backend
from litelower_lowering.backends.jit import JitBackend
from litelower_lowering.backends.jit.runtime import cache
from support import jit, oracle, small_models
from support.networks import Network

pytestmark = jit.needs_jit
MODEL, X = small_models.dense(), small_models.noise(2, 4)


@pytest.fixture(autouse=True)
def new_machine(monkeypatch, tmp_path):
    target = replace(jit.targets.host_target(), measured=False)
    monkeypatch.setattr(jit.targets, "host_target", lambda: target)
    monkeypatch.setattr(backend, "_speedups", {})
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "kernels")


def start_another_process(monkeypatch):
    backend._speedups.clear()
    monkeypatch.setattr(trial, "_speedup", lambda _: pytest.fail("the trial ran"))


def test_planning_and_explicit_lists_run_no_trial(monkeypatch):
    start_another_process(monkeypatch)
    assert litelower.inspect(MODEL).backends == ("xnnpack", "jit", "numpy")
    litelower.load(MODEL, ["xnnpack"])


def test_the_real_trial_finds_agreement_in_each_arithmetic():
    litelower.load(MODEL)
    speedups = JitBackend().speedups()
    assert list(speedups) == ["int8", "uint8", "float32", "dynamic-range", "int4"]
    assert all(speedup > 0 for speedup in speedups.values())


@pytest.mark.parametrize(("speedup", "leader"), [(1.5, "jit"), (0.7, "xnnpack")])
@pytest.mark.parametrize(
    "start",
    [litelower.load, litelower.Delegate, lambda model: litelower.Interpreter(model_content=model)],
    ids=["load", "Delegate", "Interpreter"],
)
def test_the_winner_leads_and_is_kept(monkeypatch, caplog, start, speedup, leader):
    monkeypatch.setattr(trial, "_speedup", lambda _: speedup)
    with caplog.at_level("INFO", "litelower"):
        assert start(MODEL).report.backends[0] == leader
    assert f"int8 {speedup:.2f}x" in caplog.text
    start_another_process(monkeypatch)
    assert litelower.inspect(MODEL).backends[0] == start(MODEL).report.backends[0] == leader


def model_in(arithmetic):
    is_hybrid = arithmetic in ("dynamic-range", "int4")
    return (trial._feed_forward if is_hybrid else trial._inverted_residual)(arithmetic)


@pytest.mark.parametrize("odd", trial._ARITHMETICS)
@pytest.mark.parametrize(("speedup", "usual"), [(0.7, 3.0), (1.2, 0.3)])
def test_each_arithmetic_goes_to_its_own_winner(monkeypatch, odd, speedup, usual):
    monkeypatch.setattr(trial, "_speedup", lambda name: speedup if name == odd else usual)
    litelower.load(MODEL)
    for arithmetic in trial._ARITHMETICS:
        is_won = (speedup if arithmetic == odd else usual) > 1
        nodes = litelower.inspect(model_in(arithmetic)).nodes
        assert {node.backend for node in nodes} == {"jit" if is_won else "xnnpack"}
        assert is_won or f"its {arithmetic} speed was" in nodes[0].diagnostics[0].message


def test_jit_keeps_what_xnnpack_refuses_in_an_arithmetic_that_it_lost(monkeypatch):
    monkeypatch.setattr(trial, "_speedup", lambda name: 0.5 if name == "float32" else 2)
    net = Network(0, "float32", (1, 32, 32, 16))
    convolved = net.conv(net.input, 16, 3)
    net.b.node("EXPAND_DIMS", [convolved.index, net.b.constant(0)], [wide := net.b.tensor(None)])
    net.b.node(
        "ARG_MAX",
        [wide, net.b.constant(4)],
        [net.b.output(None, "int32")],
        "ArgMaxOptions",
        output_type=2,
    )
    nodes = litelower.load(net.b.build()).report.nodes
    assert (nodes[0].backend, nodes[-1].backend) == ("xnnpack", "jit")


def test_a_measured_processor_needs_no_load_first(monkeypatch):
    target = replace(jit.targets.host_target(), measured=True)
    monkeypatch.setattr(jit.targets, "host_target", lambda: target)
    start_another_process(monkeypatch)
    before = litelower.inspect(MODEL)
    litelower.load(MODEL)
    assert before.backends[0] == "jit"
    assert litelower.inspect(MODEL) == before


def test_wrong_results_are_told_and_keep_jit_out(monkeypatch):
    class Wrong:
        def instantiate(self):
            return lambda x: [x * 0]

    monkeypatch.setattr(JitBackend, "compile", lambda *_: Wrong())
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="float32 and .* results differ from XNNPACK's"):
            run = litelower.load(MODEL)
        oracle.assert_matches(run(X)[0], oracle.run_litert(MODEL, [[X]])[0][0])
        start_another_process(monkeypatch)
    for node in litelower.inspect(MODEL).nodes:
        assert (node.backend, node.diagnostics[0].code) == ("xnnpack", "jit-processor")
