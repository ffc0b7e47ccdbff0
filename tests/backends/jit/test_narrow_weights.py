"""Weights of 2 to 16 bits: their products on every target, and what they take in memory."""

import numpy as np
import pytest

import litelower
from litelower_lowering.execution.weights import shelf_for
from support import jit, oracle

pytestmark = jit.needs_jit

LIMITS = {"int2": (-2, 2), "int4": (-8, 8), "int8": (-127, 128)}
SIZES = [(1, 192, 80), (7, 96, 49), (29, 160, 131)]  # rows, depth and channels


def quantized_weights(b, rng, shape, kind, block=0):
    """The tensor, and the real numbers that it stands for."""
    steps = rng.integers(*LIMITS[kind], shape)
    if not block:
        scales = rng.uniform(0.5, 2, shape[0]).astype(np.float32) / np.abs(steps).max()
        real = steps * scales.reshape(-1, *[1] * (len(shape) - 1))
        return b.constant(steps, kind, scale=scales), real
    scales = (rng.uniform(0.1, 2, (shape[0], shape[1] // block)) / 8).astype(np.float16)
    weights = b.constant(steps, kind)
    b.quantize_in_blocks(weights, scales)
    return weights, steps * scales.astype(np.float32).repeat(block, 1)


def dense(b, x, weights, bias, shape):
    inputs = [x, weights, b.constant(bias, "float32")]
    b.node("FULLY_CONNECTED", inputs, [b.output(shape)], "FullyConnectedOptions")


def expanded(b, weights, shape):
    b.node("DEQUANTIZE", [weights], [real := b.tensor(shape)])
    return real


def on_jit(b, *inputs, **settings):
    return litelower.load(b.build(), ["jit"], fallback=False, **settings)(*inputs)


def in_bytes(rows):
    """Each row as 8 bits over its own range, which is what LiteRT multiplies."""
    low, high = np.minimum(rows.min(1), 0)[:, None], np.maximum(rows.max(1), 0)[:, None]
    step = (high - low) / 255
    return np.round(rows / step) * step


def packed_bytes(run):
    return shelf_for(run.executor.runtime).store.nbytes


@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize("kind", LIMITS)
@pytest.mark.parametrize("name", jit.NAMES[1:])
def test_dynamic_range_layers_are_as_near_as_8_bit_activations_allow(name, kind, block):
    rng, b, cases = np.random.default_rng(block), litelower.Builder(), []
    for rows, depth, channels in SIZES:
        depth -= 3 * (not block and rows > 1)
        weights, real = quantized_weights(b, rng, (channels, depth), kind, block)
        data = (rng.normal(0.5, 1, (rows, depth)) * rng.uniform(0.1, 9, (rows, 1))).astype("f4")
        dense(b, b.input(data.shape), weights, bias := rng.normal(size=channels), (rows, channels))
        cases.append((data, data @ real.T + bias, in_bytes(data) @ real.T + bias))
    with jit.on_target(name), jit.guard_pages("end"):
        results = on_jit(b, *(data for data, *_ in cases))
    for actual, (_, exact, rounded) in zip(results, cases, strict=True):
        assert oracle.relative_rms(actual, exact) < 1.3 * oracle.relative_rms(rounded, exact)


@pytest.mark.parametrize("form", ["int2", "int4", "int8", "blockwise", "float16"])
@pytest.mark.parametrize("name", jit.NAMES[1:])
def test_weight_only_layers_keep_float32_precision(name, form):
    rng, b, cases = np.random.default_rng(0), litelower.Builder(), []
    for rows, depth, channels in SIZES:
        shape = (channels, depth - (form != "blockwise"))
        if form == "float16":
            weights = b.constant(real := rng.normal(size=shape).astype(np.float16))
        else:
            kind, block = ("int4", 32) if form == "blockwise" else (form, 0)
            weights, real = quantized_weights(b, rng, shape, kind, block)
        data, bias = rng.normal(size=(rows, shape[1])).astype("f4"), rng.normal(size=channels)
        dense(b, b.input(data.shape), expanded(b, weights, shape), bias, (rows, channels))
        cases.append((data, (data @ real.T.astype(float) + bias).astype("f4")))
    with jit.on_target(name), jit.guard_pages("end"):
        results = on_jit(b, *(data for data, _ in cases))
    for actual, (_, exact) in zip(results, cases, strict=True):
        oracle.assert_matches(actual, exact)


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("name", jit.NAMES[1:])
def test_int4_weights_of_quantized_layers_give_exact_sums(name, activations):
    rng, b, limits = np.random.default_rng(1), litelower.Builder(), np.iinfo(activations)
    point, bias_type = (-7, "int32") if activations == "int8" else (0, "int64")
    x = b.input([1, 5, 6, 22], activations, scale=1, zero_point=point)
    steps = rng.integers(-8, 8, (37, 3, 3, 22))
    steps[0], steps[1] = -8, 7
    weights = b.constant(steps, "int4", scale=np.ones(37))
    bias = b.constant(rng.integers(-9999, 9999, 37), bias_type, scale=np.ones(37))
    y = b.output([1, 5, 6, 37], activations, scale=1500)
    b.node("CONV_2D", [x, weights, bias], [y], "Conv2DOptions", stride_w=1, stride_h=1)
    data = rng.choice([limits.min, limits.max, limits.max], (1, 5, 6, 22)).astype(activations)
    with jit.on_target(name), jit.guard_pages("end"):
        (actual,) = on_jit(b, data)
    oracle.assert_matches(actual, oracle.run_litert(b.build(), [[data]])[0][0], steps=1)


@pytest.mark.parametrize("name", jit.NAMES[1:])
def test_a_dynamic_range_convolution_pads_with_real_zeros(name):
    rng, b = np.random.default_rng(2), litelower.Builder()
    weights, _ = quantized_weights(b, rng, (24, 3, 3, 10), "int8")
    inputs = [b.input([2, 6, 7, 10]), weights, b.constant(rng.normal(size=24), "float32")]
    b.node("CONV_2D", inputs, [b.output([2, 6, 7, 24])], "Conv2DOptions", stride_w=1, stride_h=1)
    data = (rng.normal(-1, 1, (2, 6, 7, 10)) * np.array([1, 30])[:, None, None, None]).astype("f4")
    with jit.on_target(name), jit.guard_pages("end"):
        (actual,) = on_jit(b, data)
    fast = oracle.run_litert(b.build(), [[data]], "xnnpack")[0][0]
    b.graph.nodes[0].inputs = (inputs[0], expanded(b, weights, (24, 3, 3, 10)), inputs[2])
    b.graph.nodes.reverse()
    exact = oracle.run_litert(b.build(), [[data]])[0][0]
    for image in range(2):
        oracle.assert_dynamic_range(actual[image], exact[image], fast[image])


@pytest.mark.parametrize("data_type", ["float32", "int8"])
@pytest.mark.parametrize(
    ("first", "second"), [((3, 5, 64), (3, 64, 50)), ((2, 1, 4, 5, 64), (3, 1, 64, 50))]
)
def test_a_batch_of_constant_matrices(first, second, data_type):
    rng, b = np.random.default_rng(3), litelower.Builder()
    steps, is_float = rng.integers(-127, 128, second), data_type == "float32"
    data = rng.integers(-100, 100, first).astype(data_type)
    exact = data.astype(float) @ steps / 64
    x = b.input(first, data_type, **({} if is_float else {"scale": 1}))
    y = b.output(exact.shape, data_type, **({} if is_float else {"scale": 16}))
    b.node("BATCH_MATMUL", [x, b.constant(steps, "int8", scale=1 / 64)], [y], "BatchMatMulOptions")
    with jit.guard_pages("end"):
        (actual,) = on_jit(b, data)
    if is_float:
        rounded = in_bytes(data.reshape(-1, 64)).reshape(first) @ steps / 64
        assert oracle.relative_rms(actual, exact) < 1.3 * oracle.relative_rms(rounded, exact)
    else:
        oracle.assert_matches(actual, oracle.run_litert(b.build(), [[data]])[0][0], steps=1)


@pytest.mark.parametrize(
    ("kind", "length", "block"),
    [("int8", 21, 0), ("int4", 24, 0), ("int4", 22, 0), ("int4", 96, 32), ("int2", 48, 0)],
)
def test_rows_of_a_quantized_table(kind, length, block):
    rng, b = np.random.default_rng(4), litelower.Builder()
    table, real = quantized_weights(b, rng, (50, length), kind, block)
    b.node("EMBEDDING_LOOKUP", [b.input([4], "int32"), table], [b.output([4, length])])
    rows = np.array([49, 0, 7, 7], np.int32)
    with jit.guard_pages("end"):
        oracle.assert_matches(on_jit(b, rows)[0], real[rows].astype(np.float32))
    with pytest.raises(litelower.ModelError, match="50"):
        on_jit(b, rows + 1)


@pytest.mark.parametrize(
    ("form", "bits"), [("int8", 8), ("int4", 4), ("int2", 2), ("blockwise", 4.5), ("float16", 16)]
)
def test_signatures_share_one_narrow_packing(form, bits):
    rng, first, shape = np.random.default_rng(5), litelower.Builder(), (256, 1024)
    for rows, b in ((1, first), (40, first.subgraph())):
        rng = np.random.default_rng(5)
        if form == "float16":
            weights = stored = b.constant(rng.normal(size=shape).astype(np.float16))
            weights = expanded(b, stored, shape)
        else:
            kind, block = ("int4", 32) if form == "blockwise" else (form, 0)
            weights = stored = quantized_weights(b, rng, shape, kind, block)[0]
        inputs = [b.input([rows, shape[1]]), weights, None]
        b.node("FULLY_CONNECTED", inputs, [b.output([rows, shape[0]])], "FullyConnectedOptions")
        b.signature(f"rows_{rows}")
        b.graph.tensors[stored].data = first.graph.tensors[stored].data  # one buffer in the file
    run, data = litelower.load(first.build(), ["jit"]), rng.normal(size=(40, 1024)).astype("f4")
    (one,), (many,) = run.signature("rows_1")(data[:1]), run.signature("rows_40")(data)
    np.testing.assert_array_equal(one, many[:1])
    assert 1 <= packed_bytes(run) / (np.prod(shape) * bits / 8) < 1.02


@pytest.mark.parametrize("change", ["overwritten", "emptied", "removed"])
def test_a_large_model_outlives_its_file(change, tmp_path):
    rng, b, path = np.random.default_rng(6), litelower.Builder(), tmp_path / "model.tflite"
    table, real = quantized_weights(b, rng, (9000, 1024), "int8")
    b.node("EMBEDDING_LOOKUP", [b.input([2], "int32"), table], [b.output([2, 1024])])
    dense(b, b.input([1, 1024]), table, np.zeros(9000), (1, 9000))
    path.write_bytes(b.build())
    run = litelower.load(path, ["jit"], fallback=False)
    if change == "removed":
        path.unlink()
    else:
        path.write_bytes(bytes(path.stat().st_size * (change == "overwritten")))
    rows = np.array([8999, 3], np.int32)
    looked_up, scores = run(rows, np.ones((1, 1024), np.float32))
    oracle.assert_matches(looked_up, real[rows].astype(np.float32))
    oracle.assert_matches(scores[0], real.sum(1).astype(np.float32), tolerance=1e-4)
