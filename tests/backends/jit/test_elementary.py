"""Vector functions against Python's double-precision ones."""

import math

import numpy as np
import pytest

import litelower
from support import jit, oracle

pytestmark = jit.needs_jit

SPECIAL = [np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-42, -1e-42, 3e38, -3e38, 88.7, -103.0]


def run(op, x, options=None, **fields):
    b = litelower.Builder()
    b.node(op, [b.input(x.shape)], [b.output(x.shape)], options, **fields)
    oracle.assert_runs_on(b.build(), "jit")
    return litelower.load(b.build(), ["jit"])(x)[0]


def arguments():
    sizes = np.append(np.geomspace(1e-30, 120, 20001), np.geomspace(120, 1e9, 5000))
    return np.concatenate([sizes, -sizes, np.linspace(-10, 10, 20001), SPECIAL]).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "exact", "ulps"),
    [
        ("EXP", np.exp, 2),
        ("LOG", np.log, 2),
        ("RSQRT", lambda x: 1 / np.sqrt(x), 2),
        ("SIN", np.sin, 3),
        ("COS", np.cos, 3),
        ("TANH", np.tanh, 3),
        ("LOGISTIC", lambda x: 1 / (1 + np.exp(-x)), 6),
        ("ELU", lambda x: np.where(x < 0, np.expm1(x), x), 2),
    ],
)
def test_within_a_few_ulp(op, exact, ulps):
    x = arguments()
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
        is_finite = np.isfinite(expected.astype(np.float32))
        actual = run(op, x)
        np.testing.assert_array_equal(actual[~is_finite], expected.astype(np.float32)[~is_finite])
    error = np.abs(actual[is_finite] - expected[is_finite])
    unit = np.spacing(np.abs(expected[is_finite]).astype(np.float32))
    subnormal = np.finfo(np.float32).tiny if op == "LOGISTIC" else 0
    assert (error <= ulps * unit.astype(np.float64) + subnormal).all()


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    x = arguments()
    wide = x.astype(np.float64)
    with np.errstate(all="ignore"):
        if approximate:
            odd = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
        else:
            odd = np.vectorize(math.erf)(wide / math.sqrt(2))
        expected = wide * (1 + odd) / 2
    actual, is_finite = run("GELU", x, "GeluOptions", approximate=approximate), np.isfinite(x)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    error = np.abs(actual[is_finite] - expected[is_finite])
    assert (error <= 2 * np.spacing(np.abs(x[is_finite]))).all()


def test_softmax_with_infinite_masks_and_nan():
    x = np.array([[0, -np.inf, 1] * 5, [np.nan, 1, 2] * 5, [-1e30, 1e30, 0] * 5], np.float32)
    powers = np.exp(x.astype(np.float64) - x.max(axis=1, keepdims=True))
    actual = run("SOFTMAX", x, "SoftmaxOptions", beta=1.0)
    np.testing.assert_allclose(actual, powers / powers.sum(axis=1, keepdims=True), rtol=1e-6)
