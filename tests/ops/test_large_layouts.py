"""Rounding that differs in one element of thousands shows only on large tensors."""

import numpy as np
import pytest

from support import oracle
from support.generators import random_quant
from support.generators.layout import Typed

EACH_TYPE = pytest.mark.parametrize("type", ["int8", "uint8", "int16"])


def assert_exact(g, path="reference"):
    [[expected]] = oracle.run_litert(g.build(), [g.arrays], path)
    [[actual]] = oracle.run_litelower(g.build(), [g.arrays], ["numpy"])
    assert len(np.unique(expected)) > 20
    oracle.assert_matches(actual, expected)


@EACH_TYPE
@pytest.mark.parametrize("op", ["MEAN", "SUM"])
@pytest.mark.parametrize("seed", range(3))
def test_reductions(op, type, seed):
    g = Typed(np.random.default_rng(seed), [type])
    result = g.output(None, type, **random_quant(g.rng, type, 8 if op == "MEAN" else 24))
    g.node(op, [g.data([3, 30_000]), g.ints([0])], [result], "ReducerOptions")
    assert_exact(g, "builtin" if op == "SUM" and type != "uint8" else "reference")


@EACH_TYPE
@pytest.mark.parametrize("flag", ["align_corners", "half_pixel_centers", None])
def test_bilinear_resize(type, flag):
    g = Typed(np.random.default_rng(0), [type])
    inputs, fields = [g.data([1, 33, 47, 3]), g.ints([257, 130])], {flag: True} if flag else {}
    g.node("RESIZE_BILINEAR", inputs, [g.result()], "ResizeBilinearOptions", **fields)
    assert_exact(g)


def test_rescaled_concatenation():
    g = Typed(np.random.default_rng(0), ["uint8"])
    quants = (random_quant(g.rng, "uint8") for _ in range(300))
    parts = [g.feed([256], "uint8", values=np.arange(256), **quant) for quant in quants]
    g.node("CONCATENATION", parts, [g.result()], "ConcatenationOptions")
    assert_exact(g)
