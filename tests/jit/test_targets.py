"""Generated nodes on the targets that are not the host's best, and the choice of the default."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import litelower
from litelower import ordering
from litelower_lowering.backends.jit import JitBackend, targets
from support import jit, oracle
from support.generators import GENERATORS, cases
from test_operators import check

pytestmark = jit.needs_jit

NEEDS_C_LIBRARY = {"SIN", "COS", "POW"}  # the emulated program has none
NEEDS_CONSTANTS = {"FLOOR_DIV", "FLOOR_MOD"}  # as divisors, which the generators rarely make
OPERATORS = sorted(JitBackend.operators() & GENERATORS.keys() - NEEDS_CONSTANTS)


@pytest.mark.parametrize("op", OPERATORS)
def test_nodes_match_litert_on_other_targets(op):
    names = [n for n in jit.NAMES[1:] if n != "neon-dot" or op not in NEEDS_C_LIBRARY]
    pending = (case for seed in range(100, 160) for case in cases(op, seed))
    for name, side in zip(names, itertools.cycle(["end", "start"])):
        with jit.on_target(name), jit.guard_pages(side):
            assert any(check(op, "jit", case, case.results()) for case in pending)


@pytest.mark.parametrize("op", sorted(NEEDS_CONSTANTS))
def test_integers_are_divided_by_a_constant(op):
    b, calls = litelower.Builder(), [[np.array([*range(-20, 20), -(2**31), 2**31 - 1], np.int32)]]
    b.node(op, [b.input([42], "int32"), b.constant(7)], [b.output([42], "int32")])
    oracle.assert_runs_on(b.build(), "jit")
    ((actual,),) = oracle.run_litelower(b.build(), calls, ["jit"])
    oracle.assert_matches(actual, oracle.run_litert(b.build(), calls)[0][0])


def relu():
    b = litelower.Builder()
    b.node("RELU", [b.input([3])], [b.output([3])])
    return b.build()


@pytest.fixture
def unmeasured(monkeypatch, tmp_path):
    target = replace(targets.host_target(), measured=False)
    monkeypatch.setattr(targets, "host_target", lambda: target)
    monkeypatch.setattr(ordering, "_verdicts", {})
    monkeypatch.setenv("LITELOWER_CACHE", str(tmp_path))


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize(("speedup", "leader"), [(1.2, "jit"), (0.9, "xnnpack")])
def test_an_unmeasured_target_leads_only_after_winning_a_trial(monkeypatch, speedup, leader):
    trials = []
    monkeypatch.setattr(ordering, "_speedup", lambda kind: trials.append(kind) or speedup)
    assert litelower.inspect(relu()).nodes[0].backend == "xnnpack"
    assert not trials
    assert litelower.load(relu()).report.nodes[0].backend == leader
    count = len(trials)
    ordering._verdicts.clear()  # as in a new process
    assert litelower.inspect(relu()).nodes[0].backend == leader
    assert litelower.load(relu()).report.nodes[0].backend == leader
    assert len(trials) == count > 0


@pytest.mark.parametrize("kind", ["int8", "uint8", "float32"])
def test_the_trial_compares_the_times_of_two_equal_results(monkeypatch, kind):
    clock = itertools.accumulate(itertools.cycle([0, 1, 0, 2]))
    monkeypatch.setattr(ordering, "perf_counter", lambda: next(clock))
    assert ordering._speedup(kind) == 2
    clock = itertools.accumulate(itertools.cycle([0, 2, 0, 1]))
    assert ordering._speedup(kind) == 0.5
