"""Float layers whose weights are mostly zeros."""

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit.kernels.sparse import SparseProduct
from support import jit, oracle

pytestmark = jit.needs_jit


def pruned(side, depth, channels, density=0.15):
    rng, b = np.random.default_rng(side), litelower.Builder()
    x = b.input([1, side, side + 1, depth])
    for count, is_last in ((channels, False), (depth, True)):
        shape = (count, 1, 1, depth + channels - count)
        weights = rng.normal(0, 0.2, shape) * (rng.random(shape) < density)
        weights[3] = 0
        inputs = [x, b.constant(weights, "float32"), b.constant(rng.normal(size=count), "float32")]
        x = (b.output if is_last else b.tensor)([1, side, side + 1, count])
        b.node("CONV_2D", inputs, [x], "Conv2DOptions", stride_w=1, stride_h=1)
    return b.build(), rng.normal(size=(1, side, side + 1, depth)).astype(np.float32)


def count_sparse(model):
    with jit.image_for(jit.targets.host_target()) as images:
        litelower.load(model, ["jit"])
    return sum(isinstance(kernel, SparseProduct) for kernel in images[0].names)


@pytest.mark.parametrize("name", jit.NAMES[1:])
@pytest.mark.parametrize("side", [6, 13])
def test_zeros_are_skipped(name, side):
    model, data = pruned(side, 70, 131)
    assert count_sparse(model) == 2
    with jit.on_target(name), jit.guard_pages("end"), jit.eager_threads():
        (actual,) = litelower.load(model, ["jit"], num_threads=2)(data)
    oracle.assert_matches(actual, oracle.run_litert(model, [[data]])[0][0])


def test_the_size_may_be_given_at_run_time():
    model, data = pruned(9, 70, 131)
    with jit.open_sizes(), jit.guard_pages("end"):
        opened = litelower.load(model, ["jit"])
    np.testing.assert_array_equal(opened(data), litelower.load(model, ["jit"])(data))


def test_a_zero_still_makes_nan_of_infinity():
    model, data = pruned(13, 70, 131)
    data[0, 2, 3, 5], data[0, 12, 13, 0] = np.inf, np.nan
    (actual,) = litelower.load(model, ["jit"])(data)
    assert np.isnan(actual).sum() == 2 * 70
    oracle.assert_matches(actual, oracle.run_litert(model, [[data]], "builtin")[0][0])


def test_weights_with_few_zeros_stay_dense():
    assert not count_sparse(pruned(13, 70, 131, 0.45)[0])
