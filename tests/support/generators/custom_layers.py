"""The custom pooling, convolution and GELU operators."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

from support.generators import Sketch, generator, pick, random_quant, random_shape
from support.generators.layers import geometry

PADDINGS = {"SAME": 1, "VALID": 2}


def onnxruntime_oracle(op, inputs, attributes, domain="com.microsoft"):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    make = onnx.helper
    arguments = [
        make.make_tensor_value_info(f"x{i}", make.np_dtype_to_tensor_dtype(x.dtype), None)
        for i, x in enumerate(inputs)
    ]
    names = [argument.name for argument in arguments]
    node = make.make_node(op, names, ["y"], domain=domain, **attributes)
    result = make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    versions = [make.make_opsetid("", 17), make.make_opsetid("com.microsoft", 1)]
    model = make.make_model(
        make.make_graph([node], op, arguments, [result]), opset_imports=versions, ir_version=9
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options)
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


@generator("BiasGelu", "FastGelu")
def bias_gelu(op, rng):
    g, shape = Sketch(rng), random_shape(rng, range(1, 7), empty=0.1)
    inputs = [g.feed(shape)]
    if op == "BiasGelu" or rng.random() < 0.7:
        inputs.append(g.feed(shape[-1:]))
    g.custom(op, inputs, [g.output(shape)])
    return g.case(expected=onnxruntime_oracle(op, g.arrays, {}), note=str(shape))


@generator("MaxpoolWithMask")
def maxpool_with_mask(op, rng):
    g, rank = Sketch(rng), int(rng.integers(1, 4))
    size, strides = rng.integers(1, 5, (2, rank))
    extent, planes = size + rng.integers(0, 6, rank), rng.integers(1, 4, 2)
    attributes = {"kernel_shape": size.tolist(), "strides": strides.tolist()}
    if rng.random() < 0.5:
        attributes["pads"] = rng.integers(0, [*size, *size]).tolist()
    elif rng.random() < 0.8:
        attributes["auto_pad"] = pick(rng, "VALID", "SAME_UPPER", "SAME_LOWER")
    mask_shape = [*pick(rng, planes, [1, 1], [1, planes[1]]), *extent]
    x = g.feed([*planes, *extent])
    mask = g.feed(mask_shape, "int32", values=rng.random(mask_shape) < 0.85)
    expected = onnxruntime_oracle(op, g.arrays, attributes)
    g.custom(op, [x, mask], [g.output(expected(*g.arrays)[0].shape)], attributes)
    return g.case(expected=expected, tolerance=0, note=f"{extent} {mask_shape} {attributes}")


@generator("MaxPool3D", "AveragePool3D")
def pool_3d(op, rng):
    g, type = Sketch(rng), pick(rng, "float32", "int8", "int16")
    extent, output, size, fields = geometry(rng, 3, dilated=False)
    strides, quant = [fields[f"stride_{axis}"] for axis in "dhw"], random_quant(rng, type)
    options = flexbuffers.Builder()
    with options.Map():
        options.String("data_format", "NDHWC")
        options.String("padding", fields["padding"])
        options.TypedVectorFromElements("ksize", [1, *size, 1])
        options.TypedVectorFromElements("strides", [1, *strides, 1])
    batch, depth = pick(rng, 1, 2), pick(rng, 1, 3, 8)
    x = g.feed([batch, *extent, depth], type, **quant)
    g.custom(op, [x], [g.output([batch, *output, depth], type, **quant)], bytes(options.Finish()))

    # LiteRT's wheel does not register these kernels.
    spare = np.maximum((np.array(output) - 1) * strides + size - extent, 0)
    pads = [*(spare // 2).tolist(), *(spare - spare // 2).tolist()]
    attributes = {"kernel_shape": size, "strides": strides, "pads": pads}
    run = onnxruntime_oracle(op.removesuffix("3D"), [np.float32(0)], attributes, domain="")

    def expected(x):
        y = np.moveaxis(run(np.moveaxis(x, -1, 1).astype(np.float32))[0], 1, -1)
        return [np.trunc(y + np.copysign(0.508, y)).astype(type) if quant else y]

    return g.case(expected=expected, note=f"{type} {extent} {size} {fields}")


@generator("Convolution2DTransposeBias")
def transpose_conv_with_bias(op, rng):
    g = Sketch(rng)
    output, extent, size, fields = geometry(rng, 2, dilated=False)
    while fields["stride_h"] > size[0] or fields["stride_w"] > size[1]:  # XNNPACK refuses gaps
        output, extent, size, fields = geometry(rng, 2, dilated=False)
    batch, depth, filters = rng.integers(1, [3, 9, 9])
    inputs = [g.feed([batch, *extent, depth]), g.weights([filters, *size, depth])]
    options = struct.pack(
        "<3i", PADDINGS[fields["padding"]], fields["stride_w"], fields["stride_h"]
    )
    g.custom(op, [*inputs, g.weights([filters])], [g.output([batch, *output, filters])], options)
    return g.case(oracle="xnnpack", note=f"{extent} {output} {size} {fields}")


@generator("MaxPoolingWithArgmax2D", "MaxUnpooling2D")
def argmax_and_back(op, rng):
    g, padding = Sketch(rng), pick(rng, *PADDINGS)
    size = np.array([rng.integers(1, 5), rng.integers(2, 5)])
    extent, (batch, depth) = size + rng.integers(0, 8, 2), rng.integers(1, [3, 9])
    pooled = -(-extent // size) if padding == "SAME" else extent // size
    shape = [batch, *extent, depth]

    def options(padding):
        return struct.pack("<6i16x", PADDINGS[padding], *size[::-1], *size[::-1], 0)

    pair = [g.tensor([batch, *pooled, depth]) for _ in range(2)]
    x = g.feed(shape, values=rng.integers(-9, 9, shape))  # with ties
    g.custom("MaxPoolingWithArgmax2D", [x], pair, options(padding))
    g.custom("MaxUnpooling2D", pair, [g.output([batch, *pooled * size, depth])], options("VALID"))
    g.graph.outputs += (pair[0],)
    return g.case(oracle="xnnpack", note=f"{shape} {size} {padding}")


@generator("aeq.hadamard_rotation")
def hadamard_rotation(op, rng):
    g, size = Sketch(rng), 2 ** int(rng.integers(14))
    shape = [*rng.integers(1, 4, pick(rng, 1, 2)).tolist(), size * int(rng.integers(1, 4))]
    options = {"hadamard_size": size, "random_binary_vector": rng.choice([-1, 1], 4).tolist()}
    g.custom(op, [g.feed(shape)], [g.output(shape)], options)
    return g.case(oracle="builtin")
