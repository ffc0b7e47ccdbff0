"""The first load on a processor that the project has not measured."""

from dataclasses import replace

import pytest

import litelower
from litelower.runtime import trial
from litelower_lowering.backends import jit as backend
from litelower_lowering.backends.jit import JitBackend
from litelower_lowering.backends.jit.runtime import cache
from support import jit, oracle, small_models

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
    assert list(speedups) == ["int8", "uint8", "float32"]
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


def test_wrong_results_are_told_and_keep_jit_out(monkeypatch):
    class Wrong:
        def instantiate(self):
            return lambda x: [x * 0]

    monkeypatch.setattr(JitBackend, "compile", lambda *_: Wrong())
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="float32 results differ from XNNPACK's"):
            run = litelower.load(MODEL)
        oracle.assert_matches(run(X)[0], oracle.run_litert(MODEL, [[X]])[0][0])
        start_another_process(monkeypatch)
    for node in litelower.inspect(MODEL).nodes:
        assert (node.backend, node.diagnostics[0].code) == ("xnnpack", "jit-processor")
