"""Rounding that small cases rarely reach, extreme options, and the limits of LiteRT's reference."""

import math
import tracemalloc

import numpy as np
import pytest

import litelower
from litelower_models.graph import SparseDimension, Sparsity
from support import oracle
from support.generators import Sketch, random_quant

HUGE = 2**31 - 1
UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}


@pytest.fixture
def g():
    return Sketch(np.random.default_rng(0))


def run(g, backends=("numpy",)):
    return litelower.load(g.build(), backends)(*g.arrays)[0]


def assert_like_litert(g):
    oracle.assert_runs_on(g.build(), "numpy")
    oracle.assert_matches(run(g), g.case().results()[0][0])


@pytest.mark.parametrize("op", ["ABS", "RELU", "EXP", "LOG", "ADD", "SUB", "MUL", "QUANTIZE"])
def test_scales_are_combined_at_the_precision_of_the_reference(g, op):
    count = 2 if op in ("ADD", "SUB", "MUL") else 1
    inputs = [g.feed([100_000], "int16", **random_quant(g.rng, "int16")) for _ in range(count)]
    output = g.output([100_000], "int16", **random_quant(g.rng, "int16", 12))
    g.node(op, inputs, [output], f"{op.title()}Options" if count == 2 else None)
    assert_like_litert(g)


@pytest.mark.parametrize(("weights", "target"), [("uint8", "int16"), ("int16", "int16")])
def test_dense_layers_with_wide_results(g, weights, target):
    bits = 8 * np.dtype(weights).itemsize
    x = g.feed([50, 3], weights, scale=2.2 / 2**bits)
    inputs = [x, g.weights([40, 3], weights, scale=1.3 / 2**bits)]
    if weights == "uint8":
        inputs.append(g.weights([40], "int32", scale=2.2 * 1.3 / 2**16))
    g.node(
        "FULLY_CONNECTED", inputs, [g.output([50, 40], target, scale=3e-4)], "FullyConnectedOptions"
    )
    assert_like_litert(g)


def test_sums_beyond_float32_stay_exact(g):
    values = g.rng.integers(100, 128, (2, 40, 4096))
    inputs = [g.feed([40, 4096], "int8", values=each, scale=1) for each in values]
    g.node("BATCH_MATMUL", inputs, [g.output([40, 40], "int32")], "BatchMatMulOptions", adj_y=True)
    np.testing.assert_array_equal(run(g), values[0] @ values[1].T)


def test_matrix_products_apply_per_channel_scales(g):
    scales, values = np.float32([0.01, 0.02, 0.04]), g.rng.integers(-127, 128, (8, 3))
    inputs = [g.feed([5, 8], "int16", scale=1e-4), g.constant(values, "int8", scale=scales, axis=1)]
    g.node("BATCH_MATMUL", inputs, [g.output([5, 3], "int16", scale=0.01)])
    exact = g.arrays[0] * 1e-4 @ (values * scales) / 0.01  # LiteRT gives only zeros
    oracle.assert_matches(run(g), exact.round().astype(np.int16), steps=1)


def test_block_sparse_int8_weights(g):
    weights = g.weights([20 * 16], "int8", scale=0.0123)
    blocks = SparseDimension(0, np.arange(21, dtype=np.int32), np.int32(np.arange(20) % 2))
    g.graph.tensors[weights].shape = (20, 32)
    levels = SparseDimension(20), blocks, SparseDimension(16)
    g.graph.tensors[weights].sparsity = Sparsity((0, 1, 2), (1,), levels)
    inputs = [
        g.feed([500, 32], "int8", scale=0.1),
        weights,
        g.weights([20], "int32", scale=0.00123),
    ]
    output = g.output([500, 20], "int8", scale=0.4)
    g.node("FULLY_CONNECTED", inputs, [output], "FullyConnectedOptions")
    assert_like_litert(g)


def test_a_large_requantization_scale_saturates(g):
    x = g.feed([1, 2], "int8", values=[100, 1], scale=1)
    weights = g.constant([[1, 0], [-1, 0], [0, 0]], "int8", scale=1)
    g.node("FULLY_CONNECTED", [x, weights], [g.output([1, 3], "int8", scale=1 / 512)])
    assert run(g, None).tolist() == [[127, -128, 0]]


def test_a_dense_layer_of_rank_7(g):
    inputs, output = [g.feed([1, 2, 1, 2, 1, 2, 4]), g.weights([3, 4])], [1, 2, 1, 2, 1, 2, 3]
    g.node(
        "FULLY_CONNECTED", inputs, [g.output(output)], "FullyConnectedOptions", keep_num_dims=True
    )
    oracle.assert_matches(run(g, None), g.case().results()[0][0])


def test_a_dense_layer_over_nothing_gives_its_bias(g):
    inputs = [g.feed([2, 0]), g.weights([3, 0]), g.constant([1.0, 2.0, 3.0])]
    g.node("FULLY_CONNECTED", inputs, [g.output([2, 3])])
    assert run(g).tolist() == [[1, 2, 3]] * 2


def test_quantized_averages_round_halves_away_from_zero(g):
    x = g.feed([1, 1, 8, 1], "int8", values=[0, 1, 0, -1, 2, 3, -2, -3], scale=1)
    fields = {"filter_height": 1, "filter_width": 2, "stride_h": 1, "stride_w": 2}
    output = g.output([1, 1, 4, 1], "int8", scale=1)
    g.node("AVERAGE_POOL_2D", [x], [output], "Pool2DOptions", **fields)
    assert run(g).ravel().tolist() == [1, -1, 3, -3]


@pytest.fixture
def little_memory():
    litelower.inspect(Sketch(None).build(), ["numpy"])  # imports are not counted
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize(("op", "reduce"), [("MAX_POOL_2D", np.max), ("AVERAGE_POOL_2D", np.mean)])
@pytest.mark.parametrize(("stride", "size"), [(1, 50), (HUGE, 1)])
def test_a_huge_window_pools_the_whole_image(g, little_memory, op, reduce, stride, size):
    fields = {"filter_height": HUGE, "filter_width": HUGE, "stride_h": stride, "stride_w": stride}
    g.node(op, [g.feed([1, 50, 50, 1])], [g.output([1, size, size, 1])], "Pool2DOptions", **fields)
    oracle.assert_matches(run(g), np.full([1, size, size, 1], reduce(g.arrays[0])))


def test_a_huge_dilation_leaves_only_the_central_tap(g, little_memory):
    weights = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
    fields = {"dilation_h_factor": HUGE, "dilation_w_factor": HUGE, **UNIT_STRIDES}
    inputs = [g.feed([1, 5, 5, 1]), g.constant(weights)]
    g.node("CONV_2D", inputs, [g.output([1, 5, 5, 1])], "Conv2DOptions", **fields)
    oracle.assert_matches(run(g), 4 * g.arrays[0])


def test_a_long_filter_is_applied_in_parts(g):
    inputs = [g.feed([1, 1, 9000, 2]), g.weights([2, 1, 500, 2]), g.weights([2])]
    g.node("CONV_2D", inputs, [g.output([1, 1, 9000, 2])], "Conv2DOptions", **UNIT_STRIDES)
    assert_like_litert(g)


def test_gelu_keeps_its_relative_accuracy_in_the_tail(g):
    x = np.linspace(-9, 9, 1001, dtype=np.float32)
    g.node("GELU", [g.feed(x.shape, values=x)], [g.output(x.shape)])
    exact = [0.5 * value * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    np.testing.assert_allclose(run(g), exact, rtol=2e-5)


@pytest.mark.parametrize("op", ["ABS", "EXP", "LOG", "LOGISTIC", "RSQRT", "SIGN", "SQRT", "TANH"])
def test_infinities_and_nan(g, op):
    g.node(op, [g.feed([6], values=[np.inf, -np.inf, np.nan, 0, -1, 100])], [g.output([6])])
    assert_like_litert(g)


def test_quantize_saturates_where_the_reference_overflows(g):
    x = g.feed([4], values=[1e30, -1e30, np.inf, -np.inf])
    g.node("QUANTIZE", [x], [g.output([4], "int8", scale=0.1, zero_point=-5)])
    assert run(g).tolist() == [127, -128, 127, -128]


def test_a_quotient_under_half_a_step_is_zero(g):
    inputs = [g.feed([3], "int8", values=each, scale=1) for each in ([1, -1, 0], [127] * 3)]
    g.node("DIV", inputs, [g.output([3], "int8", scale=1)])
    assert run(g).tolist() == [0, 0, 0]


def test_int16_values_on_two_scales_are_ordered_by_what_they_mean(g):
    first = g.feed([2], "int16", values=[10, 10], scale=0.5)
    second = g.feed([2], "int16", values=[2, 3], scale=2)
    g.node("LESS", [first, second], [g.output([2], "bool")])
    assert run(g).tolist() == [False, True]


def test_a_flat_quantized_softmax_over_many_classes(g):
    x = g.feed([1, 2000], "int8", values=np.zeros(2000), scale=0.1)
    output = g.output([1, 2000], "int8", scale=1 / 256, zero_point=-128)
    g.node("SOFTMAX", [x], [output], "SoftmaxOptions", beta=1)
    assert (run(g) == -128).all()  # the reference aborts the process here
