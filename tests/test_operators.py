"""Generated nodes of every operator, on every back end that takes them, against LiteRT.

LITELOWER_SEEDS raises the number of seeds, and LITELOWER_FIRST_SEED moves them.
"""

import os
from functools import lru_cache
from importlib.util import find_spec

import pytest

import litelower
from litelower_models.reader import read_model
from support import oracle
from support.generators import GENERATORS, cases

FIRST_SEED = int(os.environ.get("LITELOWER_FIRST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("LITELOWER_SEEDS", "12")))
BACKENDS = [
    name for name in ("numpy", "xnnpack", "jit") if find_spec(f"litelower_lowering.backends.{name}")
]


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


def check(op, backend, case, expected):
    """Compare one case's outputs, and tell whether `backend` ran its `op` node."""
    backends = list(dict.fromkeys([backend, "numpy"]))
    report = litelower.inspect(case.model, backends)
    assert report.ok, "\n".join(map(str, report.diagnostics))
    nodes = [node for node in report.nodes if node.op == op]
    assert nodes
    assert all(node.status != "unsupported" for node in nodes), report.diagnostics
    if backend != "numpy" and all(node.backend != backend for node in nodes):
        return False
    results = oracle.run_litelower(case.model, case.calls, backends)
    if case.float_model:
        exact = oracle.run_litert(case.float_model, case.calls)
        fast = oracle.run_litert(case.model, case.calls, "xnnpack")
        for call in zip(results, exact, fast, strict=True):
            for arrays in zip(*call, strict=True):
                oracle.assert_dynamic_range(*arrays)
        return True
    tensors = read_model(case.model).subgraphs[0].tensors
    for call in zip(results, expected, strict=True):
        for output, actual, wanted in zip(report.outputs, *call, strict=True):
            # Indices and other plain integers are exact on every back end.
            steps = int(backend != "numpy" and tensors[output.index].quantization is not None)
            oracle.assert_matches(actual, wanted, steps=steps, tolerance=case.tolerance)
    return True
