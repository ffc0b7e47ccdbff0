"""Convolutions, matrix products, pooling and normalisation."""

import math

import numpy as np

from litelower_models.graph import Options, Quantization
from support.generators import Sketch, generator, pick, random_quant, random_shape, random_values
from support.generators.elementwise import (
    BYTES,
    CLAMPS,
    QUANTIZED,
    pick_type,
    shrunk,
    sparse_matrix,
)

# The types of the data and of the weights.
MODES = [("float32", "float32")] * 3 + [("int8", "int8")] * 3
MODES += [("uint8", "uint8"), ("int16", "int8"), ("float32", "int8")]


def geometry(rng, rank, *, dilated=True):
    """Spatial sizes before and after a random window, its size, and the options that state it."""
    size, strides = rng.integers(1, 5 if rank < 3 else 4, (2, rank))
    dilation = rng.integers(1, 4, rank) if dilated and rng.random() < 0.4 else np.ones(rank, int)
    span, padding = (size - 1) * dilation + 1, pick(rng, "SAME", "VALID")
    extent = rng.integers(1, 12 if rank < 3 else 6, rank) + (span - 1) * (padding == "VALID")
    output = -(-(extent - (span - 1) * (padding == "VALID")) // strides)
    fields = {"padding": padding}
    for axis, stride, gap in zip("dhw"[-rank:], strides.tolist(), dilation.tolist(), strict=True):
        fields |= {f"stride_{axis}": stride} | ({f"dilation_{axis}_factor": gap} if dilated else {})
    return extent.tolist(), output.tolist(), size.tolist(), fields


def contraction(
    op, rng, mode, shapes, axis, table, fields, *, per_channel=True, bias=True, target=None
):
    """One node on data, weights and output of these shapes, with channels along `axis`."""
    (type, weight_type), (data_shape, weight_shape, shape) = mode, shapes
    channels, is_hybrid = weight_shape[axis], type == "float32" != weight_type
    unit = pick(rng, 1, 1, 1, 1e-6) if type != "float32" else 1
    values, data = (
        random_values(rng, weight_shape, weight_type),
        random_values(rng, data_shape, type),
    )
    if weight_type == "float32":  # as in trained layers, whose sums stay near their clamps
        values /= np.float32(math.sqrt(values.size / channels))
    source, weighting = random_quant(rng, type, 8 * unit), {}
    if weight_type == "uint8":
        weighting = random_quant(rng, "uint8", 2 * unit)
    elif weight_type != "float32":
        is_per_channel = per_channel and rng.random() < 0.7
        count = channels if is_per_channel or (is_hybrid and op == "DEPTHWISE_CONV_2D") else 1
        peak = np.abs(values.astype(float)).max(initial=1)
        weighting = {"scale": unit * rng.uniform(0.3, 1, count) / peak, "axis": axis}
    spread = 8 * unit**2 * math.sqrt(math.prod(weight_shape) / channels)
    result = random_quant(rng, type, spread * pick(rng, 1, 2, 2, 2, 0.01, 100))
    bias_type = {"float32": "float32", "int16": "int64"}.get(type, "int32")
    offsets = random_values(rng, [channels], bias_type)
    if unit == 1 and table != "BatchMatMulOptions":
        fields = fields | {"fused_activation_function": pick(rng, *CLAMPS[: 2 if is_hybrid else 5])}
    is_constant = is_hybrid or weight_type == "int4" or rng.random() < 0.8

    def build(values, weight_type, weighting):
        g = Sketch(rng)
        inputs = [g.feed(data_shape, type, values=data, **source)]
        if is_constant:
            inputs.append(g.constant(values, weight_type, **weighting))
        else:
            inputs.append(g.feed(weight_shape, weight_type, values=values, **weighting))
        if target is not None:
            inputs = [g.constant(target, "int32"), *inputs[::-1]]
        if bias:
            scale = {"scale": source["scale"] * weighting["scale"]} if source else {}
            inputs.append(g.constant(offsets, bias_type, **scale))
        g.node(op, inputs, [g.output(shape, type, **result)], table, **fields)
        return g

    case = build(values, weight_type, weighting).case(note=f"{mode} {shapes} {fields}")
    if is_hybrid:
        scales = np.expand_dims(weighting["scale"], tuple(np.delete(range(values.ndim), axis)))
        case.float_model = build(values * scales.astype(np.float32), "float32", {}).build()
    return case


def channel_count(rng, mode):
    """Dynamic-range errors are compared as statistics, which takes a few elements."""
    return int(rng.integers(16, 40)) if mode[0] == "float32" != mode[1] else pick(rng, 1, 3, 8, 17)


@generator("CONV_2D")
def conv(op, rng):
    mode = pick(rng, *MODES, ("int8", "int4"))
    extent, output, size, fields = geometry(rng, 2)
    batch, groups = pick(rng, 1, 1, 2), pick(rng, 1, 1, 1, 2, 3)
    depth, filters = channel_count(rng, mode), channel_count(rng, mode) * groups
    groups = 1 if mode == ("float32", "int8") else groups
    shapes = [batch, *extent, depth * groups], [filters, *size, depth], [batch, *output, filters]
    return contraction(op, rng, mode, shapes, 0, "Conv2DOptions", fields)


@generator("DEPTHWISE_CONV_2D")
def depthwise(op, rng):
    mode = pick(rng, *MODES, ("int8", "int4"))
    extent, output, size, fields = geometry(rng, 2)
    batch, depth, multiplier = pick(rng, 1, 1, 2), channel_count(rng, mode), pick(rng, 1, 1, 2, 3)
    filters, fields["depth_multiplier"] = depth * multiplier, multiplier
    shapes = [batch, *extent, depth], [1, *size, filters], [batch, *output, filters]
    return contraction(op, rng, mode, shapes, 3, "DepthwiseConv2DOptions", fields)


@generator("TRANSPOSE_CONV")
def transpose_conv(op, rng):
    mode = pick(rng, *MODES)
    output, extent, size, fields = geometry(rng, 2, dilated=False)
    batch, depth, filters = pick(rng, 1, 1, 2), channel_count(rng, mode), channel_count(rng, mode)
    shapes = [batch, *extent, depth], [filters, *size, depth], [batch, *output, filters]
    settings = {"bias": rng.random() < 0.7, "target": shapes[2]}
    return contraction(op, rng, mode, shapes, 0, "TransposeConvOptions", fields, **settings)


@generator("CONV_3D", "CONV_3D_TRANSPOSE")
def conv_3d(op, rng):
    large, small, size, fields = geometry(rng, 3)
    batch, depth, filters = rng.integers(1, [3, 5, 5]).tolist()
    shapes = [batch, *large, depth], [*size, depth, filters], [batch, *small, filters]
    is_transposed = op != "CONV_3D"
    shapes = shapes[::-1] if is_transposed else shapes
    settings = {"bias": rng.random() < 0.7, "target": shapes[2] if is_transposed else None}
    axis = 4 - is_transposed
    return contraction(op, rng, MODES[0], shapes, axis, "Conv3DOptions", fields, **settings)


@generator("FULLY_CONNECTED")
def fully_connected(op, rng):
    mode = pick(rng, *MODES, ("int8", "int4"), ("float32", "int4"), ("int16", "int4"))
    rows, keeps = random_shape(rng, range(5), empty=0.05 * (mode[0] == mode[1])), rng.random() < 0.5
    depth, units = channel_count(rng, mode) * pick(rng, 2, 6), channel_count(rng, mode)
    shapes = [*rows, depth], [units, depth], [*rows, units] if keeps else [math.prod(rows), units]
    fields = {"keep_num_dims": keeps, "asymmetric_quantize_inputs": rng.random() < 0.5}
    bias = rng.random() < 0.7
    return contraction(op, rng, mode, shapes, 0, "FullyConnectedOptions", fields, bias=bias)


@generator("FULLY_CONNECTED")
def fully_connected_compressed(op, rng):
    rows, units, block = int(rng.integers(1, 5)), int(rng.integers(16, 40)), pick(rng, 32, 64)
    depth = block * int(rng.integers(1, 4))
    data, values = random_values(rng, [rows, depth]), random_values(rng, [units, depth], "int4")
    scales = rng.uniform(0.01, 0.2, (units, depth // block)).astype(np.float16)

    def build(make_weights):
        g = Sketch(rng)
        inputs = [g.feed(data.shape, values=data), make_weights(g), None]
        g.node(op, inputs, [g.output([rows, units])], "FullyConnectedOptions")
        return g

    def in_blocks(g):
        fields = {"scales": g.constant(scales), "zero_points": -1, "block_size": block}
        index, details = g.constant(values, "int4"), Options("BlockwiseQuantization", fields)
        none = np.zeros(0, np.float32), np.zeros(0, np.int64)
        g.graph.tensors[index].quantization = Quantization(*none, details=details)
        return index

    if rng.random() < 0.5:
        return build(lambda g: sparse_matrix(g, units, depth)).case(note="sparse")
    real = build(lambda g: g.constant(values * scales.repeat(block, 1).astype(np.float32)))
    return build(in_blocks).case(oracle="xnnpack", float_model=real.build(), note="blockwise")


@generator("BATCH_MATMUL")
def batch_matmul(op, rng):
    mode = pick(rng, *MODES[:6], ("int16", "int16"), ("int16", "int8"), ("float32", "int8"))
    batch = [min(size, 4) for size in random_shape(rng, range(4))]
    first, second = batch, shrunk(rng, batch)
    first, second = (second, first) if rng.random() < 0.3 else (first, second)
    rows, depth, columns = (channel_count(rng, mode) for _ in range(3))
    fields = {"adj_x": rng.random() < 0.3, "adj_y": rng.random() < 0.5}
    first = [*first, *[rows, depth][:: -1 if fields["adj_x"] else 1]]
    second = [*second, *[depth, columns][:: -1 if fields["adj_y"] else 1]]
    shapes, axis = (first, second, [*batch, rows, columns]), len(second) - 1 - fields["adj_y"]
    settings = {"bias": False, "per_channel": False}
    return contraction(op, rng, mode, shapes, axis, "BatchMatMulOptions", fields, **settings)


@generator("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(op, rng):
    g, type = Sketch(rng), "float32" if op == "L2_POOL_2D" else pick_type(rng, QUANTIZED)
    extent, output, size, fields = geometry(rng, 2, dilated=False)
    if rng.random() < 0.2:
        size, output, fields["padding"] = extent, [1, 1], "VALID"
    elif fields["padding"] == "SAME" and rng.random() < 0.3:
        size = rng.integers(1, 30, 2).tolist()
    batch, depth, quant = pick(rng, 1, 1, 2), pick(rng, 1, 3, 8, 17), random_quant(rng, type)
    fields |= {"filter_height": size[0], "filter_width": size[1]}
    fields["fused_activation_function"] = pick(rng, *CLAMPS)
    x = g.feed([batch, *extent, depth], type, **quant)
    g.node(op, [x], [g.output([batch, *output, depth], type, **quant)], "Pool2DOptions", **fields)
    return g.case(note=f"{type} {extent} {fields}")


@generator("SOFTMAX")
def softmax(op, rng):
    g, type = Sketch(rng), pick_type(rng, f"{QUANTIZED} float16")
    shape, result_type, result = random_shape(rng, range(1, 7)), type, {}
    if type == "int16":
        result = {"scale": 2**-15}
    elif "8" in type:
        result_type = pick(rng, type, type, type, "int16")
        limits = np.iinfo(result_type)
        result = {"scale": 2.0**-limits.bits, "zero_point": limits.min}
    x = g.feed(shape, type, **random_quant(rng, type, pick(rng, 1, 8, 30, 300)))
    beta = pick(rng, 1, 1, 1, 0.3, 2.5)
    g.node(op, [x], [g.output(shape, result_type, **result)], "SoftmaxOptions", beta=beta)
    return g.case(note=f"{type} to {result_type} {shape} {beta}")


@generator("LOG_SOFTMAX", "L2_NORMALIZATION")
def row_normalisation(op, rng):
    g, type, shape = Sketch(rng), pick_type(rng, BYTES), random_shape(rng, range(1, 5))
    source, result = random_quant(rng, type, pick(rng, 1, 8, 30, 300)), {}
    if source:
        steps, offset = (16, 255) if op == "LOG_SOFTMAX" else (128, 128)
        result = {"scale": 1 / steps, "zero_point": np.iinfo(type).min + offset}
    table = "L2NormOptions" if op == "L2_NORMALIZATION" else None
    g.node(op, [g.feed(shape, type, **source)], [g.output(shape, type, **result)], table)
    return g.case(note=f"{type} {shape} {source}")


@generator("LOCAL_RESPONSE_NORMALIZATION")
def local_response(op, rng):
    g, shape = Sketch(rng), random_shape(rng, 4)
    fields = {"radius": pick(rng, 0, 1, 2, 20), "bias": rng.uniform(1, 2)}
    fields |= {"alpha": rng.uniform(0, 0.5), "beta": pick(rng, 0.5, 0.75, 1)}
    g.node(op, [g.feed(shape)], [g.output(shape)], "LocalResponseNormalizationOptions", **fields)
    return g.case(oracle="builtin")  # the reference leaves out the window's last channel
