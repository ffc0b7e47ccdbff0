"""Generated nodes on the targets that are not the host's best."""

import itertools
import re

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit import JitBackend
from support import jit, oracle
from support.generators import GENERATORS, cases
from support.nodes import check

pytestmark = jit.needs_jit

ARM = [name for name in jit.NAMES if name.startswith("neon")]
NEEDS_C_LIBRARY = {
    "SIN",
    "COS",
    "POW",
    "FLOOR_MOD",
    "LOCAL_RESPONSE_NORMALIZATION",
}  # the emulated program has none
OPERATORS = sorted(JitBackend.operators() & GENERATORS.keys())


@pytest.mark.parametrize("op", OPERATORS)
def test_nodes_match_litert_on_other_targets(op):
    names = [n for n in jit.NAMES[1:] if n not in ARM]
    if op not in NEEDS_C_LIBRARY:  # Arm's rows differ only in how they multiply
        names += ARM if re.search("CONV|MATMUL|CONNECTED|LSTM|RNN|SVDF", op) else ARM[-1:]
    pending = (case for seed in range(100, 160) for case in cases(op, seed))
    for name, side in zip(names, itertools.cycle(["end", "start"])):
        with jit.on_target(name), jit.guard_pages(side):
            assert any(check(op, "jit", case, case.results()) for case in pending)


@pytest.mark.parametrize("op", ["FLOOR_DIV", "FLOOR_MOD"])
def test_integers_are_divided_by_a_constant(op):
    b, calls = litelower.Builder(), [[np.array([*range(-20, 20), -(2**31), 2**31 - 1], np.int32)]]
    b.node(op, [b.input([42], "int32"), b.constant(7)], [b.output([42], "int32")])
    oracle.assert_runs_on(b.build(), "jit")
    ((actual,),) = oracle.run_litelower(b.build(), calls, ["jit"])
    oracle.assert_matches(actual, oracle.run_litert(b.build(), calls)[0][0])


@pytest.mark.parametrize("op", OPERATORS)
def test_nodes_match_litert_with_their_sizes_given_at_run_time(op):
    pending = (case for seed in range(200, 260) for case in cases(op, seed))
    with jit.open_sizes(), jit.guard_pages("end"):
        for _ in range(4):
            assert any(check(op, "jit", case, case.results()) for case in pending)
