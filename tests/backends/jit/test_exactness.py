"""Inputs on which a quicker form of a node would give other values than the plain one."""

import numpy as np
import pytest

import litelower
from support import jit, oracle

pytestmark = jit.needs_jit


def check(b, *inputs, path="reference", steps=1, calls=1):
    content = b.build()
    expected = oracle.run_litert(content, [inputs] * calls, path)
    for threads in (1, 2):
        actual = oracle.run_litelower(
            content, [inputs] * calls, ["jit"], fallback=False, num_threads=threads
        )
        for ours, theirs in zip(actual, expected, strict=True):
            oracle.assert_matches(ours[0], theirs[0], steps=steps)
    return actual[-1][0], expected[-1][0]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def then(b, op, *inputs, shape=None, options=None, **fields):
    result = b.tensor(shape or b.graph.tensors[inputs[0]].shape)
    b.node(op, inputs, [result], options, **fields)
    b.graph.outputs = (result,)
    return result


def blur(b, x):
    window = {"filter_width": 3, "filter_height": 3, "stride_w": 1, "stride_h": 1}
    return then(b, "AVERAGE_POOL_2D", x, options="Pool2DOptions", **window)


def test_a_stencil_over_a_variable_that_is_cut_into_strips():
    b, shape = litelower.Builder(), (1, 160, 128, 8)

    def handle(b):
        b.node(
            "VAR_HANDLE",
            [],
            [name := b.tensor([], "resource")],
            "VarHandleOptions",
            shared_name="v",
        )
        return name

    start = b.subgraph()
    start.node("ASSIGN_VARIABLE", [handle(start), start.constant(noise(*shape))], [])
    b.node("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=1)
    variable, x = handle(b), b.input(shape)
    total = then(b, "ADD", blur(b, then(b, "READ_VARIABLE", variable, shape=shape)), x)
    b.node("ASSIGN_VARIABLE", [variable, total], [])
    then(b, "READ_VARIABLE", variable, shape=shape)
    check(b, noise(*shape), calls=3)


def test_a_stencil_in_a_loop_that_is_cut_into_strips():
    b, shape = litelower.Builder(), (1, 160, 128, 8)
    cond, body = b.subgraph(), b.subgraph()
    _, turn, turns = cond.input(shape), cond.input([], "int32"), cond.input([], "int32")
    cond.node("LESS", [turn, turns], [cond.output([], "bool")])
    x, turn, turns = body.input(shape), body.input([], "int32"), body.input([], "int32")
    body.node("ADD", [turn, body.constant(1)], [following := body.tensor([], "int32")])
    body.graph.outputs = (blur(body, x), following, turns)
    inputs = [b.input(shape), b.constant(0), b.input([], "int32")]
    outputs = [b.output(shape), b.tensor([], "int32"), b.tensor([], "int32")]
    b.node("WHILE", inputs, outputs, "WhileOptions", cond_subgraph_index=1, body_subgraph_index=2)
    check(b, noise(*shape), np.array(3, np.int32))


@pytest.mark.parametrize("before", ["SOFTMAX", "EXP"])
def test_dilating_what_a_kernel_has_made(before):
    b = litelower.Builder()
    options = {"options": "SoftmaxOptions", "beta": 1} if before == "SOFTMAX" else {}
    x = then(b, before, b.input([3, 4]), **options)
    then(b, "DILATE", x, b.constant([2, 1]), b.constant(0.5), shape=(5, 4))
    check(b, noise(3, 4))


def test_a_product_is_rounded_before_the_next_node_adds_it():
    b = litelower.Builder()
    x, y = b.input([999]), b.input([999])
    then(b, "SUB", then(b, "MUL", x, y), then(b, "MUL", y, x))
    actual, _ = check(b, noise(999), noise(2, 999)[1])
    assert not actual.any()


@pytest.mark.parametrize(("kind", "side"), [("int8", 1200), ("uint8", 900), ("int16", 150)])
@pytest.mark.parametrize("op", ["MEAN", "AVERAGE_POOL_2D"])
def test_long_quantized_sums(op, kind, side):
    b, top = litelower.Builder(), np.iinfo(kind).max
    x, y = b.input([1, side, side, 3], kind, scale=1), b.output([1, 1, 1, 3], kind, scale=1)
    if op == "MEAN":
        b.node(op, [x, b.constant([1, 2])], [y], "ReducerOptions", keep_dims=True)
    else:
        window = {"filter_width": side, "filter_height": side, "stride_w": 1, "stride_h": 1}
        b.node(op, [x], [y], "Pool2DOptions", padding="VALID", **window)
    levels = np.array([7, top // 3, top - 6], kind)
    actual, _ = check(b, np.tile(levels, (1, side, side, 1)))
    np.testing.assert_array_equal(actual.ravel(), levels)


def test_a_long_float_mean_does_not_drift():
    b, levels = litelower.Builder(), np.float32([0.1, 0.7, 1.3])
    then(b, "MEAN", b.input([500_000, 3]), b.constant([0]), shape=(3,), options="ReducerOptions")
    (actual,) = litelower.load(b.build(), ["jit"], fallback=False)(np.tile(levels, (500_000, 1)))
    oracle.assert_matches(actual, levels)


@pytest.mark.parametrize("depth", [511, 512, 3000, 20_000])
def test_deep_int16_products_of_equal_terms(depth):
    b = litelower.Builder()
    weights = b.constant(np.arange(112, 128).repeat(depth).reshape(16, -1), "int8", scale=1)
    x = b.input([2, depth], "int16", scale=1)
    y = b.output([2, 16], "int16", scale=127 * depth)
    bias = b.constant([5] * 16, "int64", scale=1)
    b.node("FULLY_CONNECTED", [x, weights, bias], [y], "FullyConnectedOptions")
    data = np.int16([[32767], [-21001]]).repeat(depth, 1)
    (actual,) = litelower.load(b.build(), ["jit"], fallback=False)(data)
    exact = (data[:, :1].astype(np.int64) * np.arange(112, 128) * depth + 5) / (127 * depth)
    np.testing.assert_allclose(actual, exact, rtol=0, atol=0.51)


def test_a_deep_int8_product_of_two_tensors_whose_halves_cancel():
    b, depth = litelower.Builder(), 8000
    inputs = [b.input(shape, "int8", scale=1) for shape in ([1, 2, depth], [1, depth, 4])]
    b.node("BATCH_MATMUL", inputs, [b.output([1, 2, 4], "int8", scale=4)], "BatchMatMulOptions")
    second = np.int8([127, -127]).repeat(depth // 2)[None, :, None].repeat(4, 2)
    second[0, 0] = 126
    check(b, np.full((1, 2, depth), 127, np.int8), second)


def test_depthwise_sums_beside_a_bias_that_float32_cannot_hold():
    b = litelower.Builder()
    weights = b.constant(np.full((1, 31, 31, 8), 127), "int8", scale=1)
    x = b.input([1, 31, 31, 8], "int8", scale=1, zero_point=-128)
    bias = b.constant(np.arange(8) - 31 * 31 * 127 * 255, "int32", scale=1)
    inputs, y = [x, weights, bias], b.output([1, 1, 1, 8], "int8", scale=1.01)
    fields = {"padding": "VALID", "stride_w": 1, "stride_h": 1, "depth_multiplier": 1}
    b.node("DEPTHWISE_CONV_2D", inputs, [y], "DepthwiseConv2DOptions", **fields)
    check(b, np.full((1, 31, 31, 8), 127, np.int8))


@pytest.mark.parametrize("length", [16, 32, 256, 1024, 4096])
@pytest.mark.parametrize("name", ["avx512-vnni", "avx2", "neon-dot", "neon", "neon-i8mm"])
def test_the_quiet_bins_of_a_spectrum(name, length):
    b, shape = litelower.Builder(), (3, 1, length // 2 + 1)
    spectrum = b.tensor(shape, "complex64")
    b.node("RFFT2D", [b.input([3, 1, length]), b.constant([1, length])], [spectrum])
    then(b, "COMPLEX_ABS", spectrum)
    tones = np.sin(2 * np.pi * np.arange(1, 4)[:, None, None] * np.arange(length) / length)
    with jit.on_target(name), jit.guard_pages("end"):
        actual, expected = check(b, tones.astype(np.float32))
    np.testing.assert_allclose(np.log(actual + 1e-9), np.log(expected + 1e-9), atol=1e-3)


def convolution(weights, size=24, after=None):
    b = litelower.Builder()
    inputs = (
        b.input([1, size, size, weights.shape[-1]]),
        b.constant(weights),
        b.constant([0.0] * len(weights)),
    )
    shape = (1, size, size, len(weights))
    y = then(b, "CONV_2D", *inputs, shape=shape, options="Conv2DOptions", stride_w=1, stride_h=1)
    if after:
        then(b, after, y)
    return b


def uses_winograd(b):
    with jit.image_for(jit.targets.host_target()) as images:
        litelower.load(b.build(), ["jit"])
    return any("Tiles" in type(kernel).__name__ for kernel in images[0].names)


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e9, 1e4, 3e37])
@pytest.mark.parametrize(("channels", "size"), [(32, 24), (192, 10)])
def test_winograd_keeps_an_odd_input_inside_its_windows(channels, size, odd):
    b = convolution(noise(channels, 3, 3, channels) / 20, size)
    assert uses_winograd(b)
    run, stock = litelower.load(b.build(), ["jit"]), oracle.interpreter(b.build())
    for place in range(6):
        data, inside = noise(1, size, size, channels), np.zeros((1, size, size), bool)
        data[0, 3 + place, 2 + place // 2, 7] = odd
        inside[0, 2 + place : 5 + place, 1 + place // 2 : 4 + place // 2] = True
        stock.set_tensor(0, data)
        stock.invoke()
        (actual,), expected = run(data), stock.get_tensor(b.graph.outputs[0])
        np.testing.assert_allclose(actual[~inside], expected[~inside], rtol=0, atol=1e-4)
        # The reference clamps infinity to the largest float.
        oracle.assert_matches(*(each[inside].clip(-3e38, 3e38) for each in (actual, expected)))


def test_winograd_leaves_a_flat_region_at_exactly_zero():
    b, data = convolution(np.abs(noise(32, 3, 3, 32))), np.abs(noise(1, 24, 24, 32))
    assert uses_winograd(b)
    data[0, 5:14, 6:19] = 0
    actual, expected = check(b, data)
    np.testing.assert_array_equal(actual == 0, expected == 0)


def test_no_winograd_where_its_errors_would_matter():
    weights = np.abs(noise(32, 3, 3, 32))
    assert uses_winograd(convolution(weights, after="LOGISTIC"))
    for after in ("SQRT", "LOG", "RSQRT", "FLOOR", "SIGN"):
        assert not uses_winograd(convolution(weights, after=after))
    assert not uses_winograd(convolution(weights * np.eye(32, dtype=np.float32)[:, None, None]))


def test_the_sign_of_nan():
    b = litelower.Builder()
    then(b, "SIGN", b.input([5]))
    check(b, np.float32([-2, 0, np.nan, 3, np.inf]))


@pytest.mark.parametrize("op", ["MAXIMUM", "MINIMUM"])
def test_extremes_beside_nan(op):
    b = litelower.Builder()
    then(b, op, b.input([3]), b.input([3]))
    check(b, np.float32([np.nan, 1, 3]), np.float32([2, np.nan, 4]))
