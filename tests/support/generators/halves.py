"""Nodes on float16 tensors, most of which LiteRT runs only through XNNPACK."""

from dataclasses import replace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support.generators import Sketch, generator, pick, random_quant, random_shape
from support.generators.elementwise import operand

HALF = "float16"
# XNNPACK rounds to float16 inside some nodes too.
TOLERANCE = 2 * float(np.finfo(HALF).eps)


def half_case(g):
    return g.case(oracle="xnnpack", tolerance=TOLERANCE, note=HALF)


def widened_case(g):
    """XNNPACK approximates functions in float16, and on a Cortex-A76 it sums in float16 too."""
    case = half_case(g)
    model = schema.ModelT.InitFromPackedBuf(case.model)
    for tensor in model.subgraphs[0].tensors:
        if tensor.type == schema.TensorType.FLOAT16:
            tensor.type, stored = schema.TensorType.FLOAT32, model.buffers[tensor.buffer]
            if stored.data is not None:
                stored.data = stored.data.view(HALF).astype(np.float32).view(np.uint8)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return replace(case, wide_model=bytes(builder.Output()))


@generator(
    *("ABS", "CEIL", "ELU", "EXP", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "RELU", "RELU6"),
    *("RELU_N1_TO_1", "RSQRT", "SQRT", "SQUARE"),
)
def half_unary(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(1, 5))
    values = rng.uniform(0.01 if op in ("LOG", "RSQRT", "SQRT") else -7, 7, shape)
    options = {"LEAKY_RELU": ("LeakyReluOptions",), "GELU": ("GeluOptions",)}.get(op, ())
    fields = {"alpha": 0.25} if op == "LEAKY_RELU" else {}
    g.node(op, [g.feed(shape, HALF, values=values)], [g.output(shape, HALF)], *options, **fields)
    return widened_case(g)


@generator("SUB", "DIV", "SQUARED_DIFFERENCE", "PRELU")
def half_binary(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(1, 5))
    values = rng.uniform(0.1, 2, shape[-1:])
    # LiteRT has no kernel for a float16 slope that is not constant.
    second = g.constant(values, HALF) if op == "PRELU" else operand(g, shape[-1:], HALF, values)
    inputs = [g.feed(shape, HALF), second]
    options = [f"{op.title()}Options"] * (op in ("SUB", "DIV"))
    g.node(op, inputs, [g.output(shape, HALF)], *options)
    return widened_case(g)


@generator("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN")
def half_reduction(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(2, 5))
    axis = int(rng.integers(len(shape)))
    inputs = [g.feed(shape, HALF, values=rng.normal(1, 1, shape)), g.constant([axis])]
    g.node(op, inputs, [g.output(shape[:axis] + shape[axis + 1 :], HALF)], "ReducerOptions")
    return widened_case(g)


@generator("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D")
def half_layer(op, rng):
    g, (rows, depth, units) = Sketch(rng), rng.integers(1, 40, 3).tolist()
    strides = {"stride_w": 1, "stride_h": 1}
    data, weights, result, options, fields = {
        "FULLY_CONNECTED": ([rows, depth], [units, depth], [rows, units], "FullyConnected", {}),
        "BATCH_MATMUL": ([2, rows, depth], [2, depth, units], [2, rows, units], "BatchMatMul", {}),
        "CONV_2D": (
            [1, rows, 5, depth], [units, 3, 3, depth], [1, rows, 5, units], "Conv2D", strides,
        ),
        "DEPTHWISE_CONV_2D": (
            [1, rows, 5, units], [1, 3, 3, units], [1, rows, 5, units], "DepthwiseConv2D",
            {**strides, "depth_multiplier": 1},
        ),
    }[op]  # fmt: skip
    inputs = [g.feed(data, HALF)]
    if op == "BATCH_MATMUL":
        inputs.append(operand(g, weights, HALF))
    else:
        inputs += [g.weights(weights, HALF), g.weights([units], HALF)]
    g.node(op, inputs, [g.output(result, HALF)], f"{options}Options", **fields)
    return widened_case(g)


@generator("QUANTIZE", "DEQUANTIZE")
def to_half(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(1, 5))
    kind = "float32" if op == "QUANTIZE" else pick(rng, "int8", "uint8")
    g.node(op, [g.feed(shape, kind, **random_quant(rng, kind))], [g.output(shape, HALF)])
    return half_case(g)
