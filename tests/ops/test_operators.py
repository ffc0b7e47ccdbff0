"""Generated nodes of every operator, on every back end that takes them, against LiteRT.

LITELOWER_SEEDS raises the number of seeds, and LITELOWER_FIRST_SEED moves them.
"""

import os
from functools import lru_cache

import pytest

from support import coverage, jit
from support.generators import GENERATORS, cases
from support.nodes import check

FIRST_SEED = int(os.environ.get("LITELOWER_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("LITELOWER_SEEDS", "12")))
PAIRS = [
    pytest.param(op, backend, marks=[jit.needs_jit] * (backend == "jit"))
    for op, backend in sorted(coverage.pinned() | {(op, "numpy") for op in GENERATORS})
]


@lru_cache(1)
def solved(op):
    if SEEDS == coverage.USUAL_SEEDS:
        chosen = [(seed, case) for seed, case, _ in coverage.covering_cases(op)]
    else:
        chosen = [(seed, case) for seed in SEEDS for case in cases(op, seed)]
    return [(seed, case, case.results()) for seed, case in chosen]


@pytest.mark.parametrize(("op", "backend"), PAIRS)
def test_matches_litert(op, backend):
    ran = 0
    for seed, case, expected in solved(op):
        try:
            ran += check(op, backend, case, expected)
        except Exception as error:
            error.add_note(f"LITELOWER_FIRST_SEED={seed} {case.note}")
            raise
    assert ran
