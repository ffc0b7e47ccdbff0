"""Types and scales that converters rarely write, and that LiteRT's kernels take all the same."""

import numpy as np

from support.generators import Sketch, generator, pick, random_quant, random_shape
from support.generators.layers import geometry


@generator("FULLY_CONNECTED")
def dense_to_int16(op, rng):
    """LiteRT reads int8 as uint8 here, so the same layer in uint8 is the oracle for both."""
    rows, depth, units = rng.integers(1, 20, 3).tolist()
    x, weights = (rng.integers(0, 256, shape) for shape in ([rows, depth], [units, depth]))
    bias, data = rng.integers(-999, 999, units), random_quant(rng, "uint8")

    def build(type, shift):
        g, point = Sketch(rng), data["zero_point"] - shift
        inputs = [
            g.feed(x.shape, type, values=x - shift, scale=data["scale"], zero_point=point),
            g.constant(weights - shift, type, scale=0.01, zero_point=128 - shift),
            g.constant(bias, "int32", scale=data["scale"] * 0.01),
        ]
        output = g.output([rows, units], "int16", scale=0.0015)
        g.node(op, inputs, [output], "FullyConnectedOptions")
        return g

    unsigned = build("uint8", 0).case()
    return pick(rng, unsigned, build("int8", 128).case(expected=lambda _: unsigned.results()[0]))


@generator("CONV_2D")
def int16_with_a_narrow_bias(op, rng):
    g, (extent, output, size, fields) = Sketch(rng), geometry(rng, 2)
    data = random_quant(rng, "int16")
    inputs = [g.feed([1, *extent, 3], "int16", **data)]
    inputs.append(g.weights([5, *size, 3], "int8", scale=0.01))
    inputs.append(g.weights([5], "int32", scale=data["scale"] * 0.01))
    result = g.output([1, *output, 5], "int16", **random_quant(rng, "int16", 60))
    fields["quantized_bias_type"] = pick(rng, "FLOAT32", "INT32")  # the first means unset
    g.node(op, inputs, [result], "Conv2DOptions", **fields)
    return g.case(note=str(fields))


@generator("BATCH_MATMUL")
def matmul_to_int32(op, rng):
    g, (rows, depth, columns) = Sketch(rng), rng.integers(1, 20, 3).tolist()
    inputs = [g.feed(s, "int8", scale=0.1) for s in ([2, rows, depth], [depth, columns])]
    g.node(op, inputs, [g.output([2, rows, columns], "int32", scale=0.01)], "BatchMatMulOptions")
    return g.case()


@generator("QUANTIZE")
def quantize_float16(op, rng):
    g, shape, type = Sketch(rng), random_shape(rng, range(1, 5)), pick(rng, "int8", "uint8")
    # A power of two, by which XNNPACK's product with the inverse is the exact quotient.
    target = random_quant(rng, type) | {"scale": 2.0 ** -int(rng.integers(3, 6))}
    values = (rng.integers(-100, 100, shape) + rng.uniform(-0.4, 0.4, shape)) * target["scale"]
    g.node(op, [g.feed(shape, "float16", values=values)], [g.output(shape, type, **target)])
    return g.case(oracle="xnnpack")


@generator("SOFTMAX")
def softmax_on_any_scale(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(1, 4))
    result = g.output(shape, "uint8", scale=1 / pick(rng, 255, 200, 128))
    x = g.feed(shape, "uint8", **random_quant(rng, "uint8"))
    g.node(op, [x], [result], "SoftmaxOptions", beta=1)
    return g.case(oracle="builtin")  # the reference takes the scale to be 1/256


@generator("GELU")
def gelu_on_offset_int16(op, rng):
    g = Sketch(rng)
    x = g.feed([300], "int16", scale=2**-12, zero_point=int(rng.integers(-9000, 9000)))
    g.node(op, [x], [g.output([300], "int16", scale=2**-11)], "GeluOptions")
    return g.case()


@generator("DIV")
def divide_offset_int16(op, rng):
    g, points = Sketch(rng), rng.integers(-99, 99, 3).tolist()
    inputs = [
        g.feed([50], "int16", values=rng.integers(*span, 50), scale=0.01, zero_point=point)
        for span, point in zip([(9000, 30000), (100, 9000)], points, strict=False)
    ]
    g.node(op, inputs, [g.output([50], "int16", scale=0.01, zero_point=points[2])], "DivOptions")
    return g.case()


@generator("TILE")
def multiples_in_a_row(op, rng):
    g, shape, times = Sketch(rng), random_shape(rng, 3), rng.integers(1, 4, 3)
    multiples = g.constant(times.reshape(pick(rng, (1, 3), (3, 1))), "int32")
    g.node(op, [g.feed(shape), multiples], [g.output((times * shape).tolist())])
    return g.case()


@generator("FAKE_QUANT")
def one_bit(op, rng):
    g, low = Sketch(rng), rng.uniform(-4, 0)
    fields = {"min": low, "max": low + rng.uniform(0.5, 8), "num_bits": 1}
    g.node(op, [g.feed([40])], [g.output([40])], "FakeQuantOptions", **fields)
    return g.case()


@generator("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
def reduce_booleans(op, rng):
    g, rows = Sketch(rng), int(rng.integers(1, 40))
    inputs = [g.feed([rows, 2], "bool"), g.constant([1])]
    g.node(op, inputs, [g.output([rows], "bool")], "ReducerOptions")
    return g.case()


@generator("MEAN")
def mean_of_plain_integers(op, rng):
    """LiteRT takes their scale to be 0, and gives zeros."""
    g, type = Sketch(rng), pick(rng, "int8", "uint8", "int16")
    shape = random_shape(rng, range(3, 6))
    g.node(op, [g.feed(shape, type), g.constant([1, 2])], [g.output(None, type)], "ReducerOptions")
    return g.case(expected=lambda x: [np.trunc(x.mean((1, 2))).astype(type)], note=type)
