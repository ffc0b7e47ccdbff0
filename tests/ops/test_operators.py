"""Generated nodes of every operator, on every back end that takes them, against LiteRT.

LITELOWER_SEEDS raises the number of seeds, and LITELOWER_FIRST_SEED moves them.
"""

import os
from functools import lru_cache

import pytest

from support.generators import GENERATORS, cases
from support.nodes import check

FIRST_SEED = int(os.environ.get("LITELOWER_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("LITELOWER_SEEDS", "12")))
BACKENDS = ["numpy", "xnnpack", "jit"]


@lru_cache(1)
def solved(op):
    return [(seed, case, case.results()) for seed in SEEDS for case in cases(op, seed)]


@pytest.mark.parametrize(
    ("op", "backend"), [(op, b) for op in sorted(GENERATORS) for b in BACKENDS]
)
def test_matches_litert(op, backend):
    ran = 0
    for seed, case, expected in solved(op):
        try:
            ran += check(op, backend, case, expected)
        except Exception as error:
            error.add_note(f"LITELOWER_FIRST_SEED={seed} {case.note}")
            raise
    if not ran and backend != "numpy":
        pytest.skip(f"{backend} takes no generated {op}")
    assert ran
