"""NaN and infinity in generated float nodes: where LiteRT's paths agree, every plan does too."""

from functools import cache
from itertools import islice

import numpy as np
import pytest

from support import coverage, oracle
from support.generators import GENERATORS, cases

PLANS = {"default": None, "numpy": ["numpy"], "xnnpack": ["xnnpack", "numpy"], "host": []}
# Their floats set shapes or trip counts, or LiteRT's C++ leaves the result undefined: it sorts
# them, or casts them to integers.
UNDEFINED = ("RANGE", "WHILE", "TOPK", "UNIQUE", "NON_MAX", "TFLite_Detection", "QUANTIZE")
# Whether LiteRT's clamps inside these lose NaN depends on the CPU and on the lane. Ours keep it.
RECURRENT = ("LSTM", "RNN", "SVDF")
TOLERANCE = 1e-4  # LiteRT's paths count as agreeing within this, and so do we


@cache
def float_cases(op):
    found = (case for seed in coverage.USUAL_SEEDS for case in cases(op, seed))
    found = (case for case in found if case.inputs and not (case.expected or case.float_model))
    usable = (c for c in found if c.inputs[0].dtype == np.float32 and c.inputs[0].size > 5)
    return list(islice(usable, 3))


def finite_or_nan(array):
    """The order of a Fourier transform's sums decides which of them are infinite and which NaN."""
    return np.where(np.isfinite(array), array, np.nan).astype(array.dtype)


def unclamped(array):
    """Many of LiteRT's kernels clamp infinity to the largest float, even with no activation."""
    if array.dtype.kind == "c":
        return finite_or_nan(array)
    if array.dtype != np.float32:
        return array
    return np.where(np.abs(array) == np.finfo(np.float32).max, np.copysign(np.inf, array), array)


def check(op, case, odd):
    first = case.inputs[0].copy()
    first.flat[[0, first.size // 2]] = odd
    calls = [[first, *case.inputs[1:]]]
    paths = ["xnnpack"] if case.oracle == "xnnpack" else [case.oracle, "builtin", "xnnpack"]
    stock = [oracle.run_litert(case.model, calls, path)[0] for path in paths]
    for plan, backends in PLANS.items():
        (outputs,) = oracle.run_litelower(case.model, calls, backends)
        for arrays in zip(outputs, *stock, strict=True):
            actual, expected, *others = map(unclamped, arrays)
            if op == "AudioSpectrogram":  # as for complex results
                actual, expected, *others = map(finite_or_nan, (actual, expected, *others))
            agreed = ~np.isnan(actual) if op.endswith(RECURRENT) else np.ones(actual.shape, bool)
            for other in others:
                agreed &= np.isclose(other, expected, TOLERANCE, TOLERANCE, equal_nan=True)
            try:
                oracle.assert_matches(actual[agreed], expected[agreed], tolerance=TOLERANCE)
            except AssertionError as error:
                error.add_note(f"on {plan}: {case.note}")
                raise


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "op", [op for op in sorted(GENERATORS) if not op.startswith(UNDEFINED) and float_cases(op)]
)
def test_non_finite_inputs(op, odd):
    for case in float_cases(op):
        check(op, case, odd)
