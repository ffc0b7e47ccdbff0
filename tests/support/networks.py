"""Seeded networks of many nodes, with the patterns that back ends fuse."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

import litelower
from litelower_models.format.writer import write_model
from litelower_models.graph import Model
from support import oracle


class Image(NamedTuple):
    index: int
    shape: tuple
    scale: float
    zero_point: int


class Network:
    """Each method adds a layer and returns its output."""

    def __init__(self, seed, kind, shape):
        self.rng, self.kind, self.b = np.random.default_rng(seed), kind, litelower.Builder()
        self.input = self.tensor(shape)
        self.b.graph.inputs = (self.input.index,)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def tensor(self, shape, like=None, fixed=None):
        scale, point = self.rng.uniform(0.02, 0.04), int(self.rng.integers(-20, 20))
        scale, point = fixed or (scale, point)
        point = 0 if self.kind == "int16" else point + 128 * (self.kind == "uint8")
        scale /= 256 if self.kind == "int16" and not fixed else 1
        scale, point = (like.scale, like.zero_point) if like else (scale, point)
        details = {} if self.kind == "float32" else {"scale": scale, "zero_point": point}
        return Image(self.b.tensor(shape, self.kind, **details), tuple(shape), scale, point)

    def node(self, op, inputs, shape, options=None, like=None, fixed=None, **fields):
        out = self.tensor(shape, like, fixed)
        indices = [each.index if isinstance(each, Image) else each for each in inputs]
        self.b.node(op, indices, [out.index], options, **fields)
        return out

    def weights(self, x, shape, axis):
        count, b = shape[axis], self.b
        spread = self.pick(12, 30, 100)  # on AVX2, each gets another kernel
        steps = self.rng.normal(0, spread, shape).round().clip(-127, 127).astype(int)
        unit = 1 / spread / np.sqrt(steps.size / count)
        bias = self.rng.normal(0, 0.3, count)
        if self.kind == "float32":
            return b.constant(steps * unit, "float32"), b.constant(bias, "float32")
        if self.kind == "uint8":
            point = int(self.rng.integers(120, 136))
            weights = b.constant(steps + 128, "uint8", scale=unit, zero_point=point)
        else:
            unit = unit * self.rng.uniform(0.7, 1.3, count)
            weights = b.constant(steps, "int8", scale=unit, axis=axis)
        sums = np.float32(unit) * np.float32(x.scale)
        wide = "int64" if self.kind == "int16" else "int32"
        return weights, b.constant(np.rint(bias / sums), wide, scale=sums)

    def conv(self, x, channels=None, size=1, stride=1, dilation=1, padding="SAME", depthwise=False):
        batch, *extent, depth = x.shape
        channels = depth if depthwise else channels
        lost = (size - 1) * dilation * (padding == "VALID")
        shape = (batch, *(-(-(n - lost) // stride) for n in extent), channels)
        layout = (1, size, size, channels) if depthwise else (channels, size, size, depth)
        return self.node(
            "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D",
            [x, *self.weights(x, layout, 3 * depthwise)],
            shape,
            "DepthwiseConv2DOptions" if depthwise else "Conv2DOptions",
            padding=padding,
            stride_w=stride,
            stride_h=stride,
            dilation_w_factor=dilation,
            dilation_h_factor=dilation,
            fused_activation_function=self.pick("NONE", "RELU", "RELU6"),
            **({"depth_multiplier": 1} if depthwise else {}),
        )

    def dense(self, x, channels):
        rows = int(np.prod(x.shape[:-1]))
        weights = self.weights(x, (channels, x.shape[-1]), 0)
        return self.node(
            "FULLY_CONNECTED", [x, *weights], (rows, channels), "FullyConnectedOptions"
        )

    def binary(self, op, x, y):
        return self.node(op, [x, y], x.shape, f"{op.title()}Options")

    def logistic(self, x):
        fixed = (2.0**-15, 0) if self.kind == "int16" else (1 / 256, -128)
        return self.node("LOGISTIC", [x], x.shape, fixed=fixed)

    def transpose(self, x, perm):
        return self.node("TRANSPOSE", [x, self.b.constant(perm)], np.take(x.shape, perm), like=x)

    def pad(self, x, widths):
        shape = np.add(x.shape, np.sum(widths, axis=1))
        return self.node("PAD", [x, self.b.constant(widths)], shape, like=x)

    def channels(self):
        return self.pick(1, 3, 4, 7, 8, 12, 16, 17, 24, 33, 48)

    def bottleneck(self, x):
        wide = self.conv(x, self.channels())
        wide = self.conv(wide, size=self.pick(3, 5), dilation=self.pick(1, 1, 2), depthwise=True)
        return self.binary("ADD", x, self.conv(wide, x.shape[-1]))

    def downsample(self, x):
        padded = self.pad(x, [[0, 0], [1, 1], [self.pick(1, 2), 1], [0, 0]])
        return self.conv(padded, self.channels(), 3, 2, 1, "VALID", self.pick(False, True))

    def residual(self, x):
        inner = self.conv(x, self.pick(16, 24, 32), 3)
        return self.binary("ADD", self.conv(inner, x.shape[-1], 3), x)

    def swish_channels_first(self, x):
        y = self.transpose(self.conv(x, self.channels()), [0, 3, 1, 2])
        return self.transpose(self.binary("MUL", y, self.logistic(y)), [0, 2, 3, 1])

    def excite(self, x):
        shape, axes = (x.shape[0], 1, 1, x.shape[3]), self.b.constant([1, 2])
        mean = self.node("MEAN", [x, axes], shape, "ReducerOptions", keep_dims=True)
        return self.binary("MUL", x, self.logistic(self.conv(self.conv(mean, 4), x.shape[3])))

    def branches(self, x):
        window = {"filter_width": 3, "filter_height": 3, "stride_w": 1, "stride_h": 1}
        op = self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        pooled = self.node(op, [x], x.shape, "Pool2DOptions", like=x, **window)
        other = self.conv(x, self.channels(), self.pick(1, 3))
        if self.kind != "float32":
            other = self.node("QUANTIZE", [other], other.shape, like=x)
        parts = [x, pooled, other]
        shape = (*x.shape[:3], sum(part.shape[3] for part in parts))
        return self.node("CONCATENATION", parts, shape, "ConcatenationOptions", like=x, axis=3)

    def upsample(self, x):
        size = [min(2 * n - self.pick(0, 1), 23) for n in x.shape[1:3]]
        op, table = self.pick(
            ("RESIZE_BILINEAR", "ResizeBilinearOptions"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighborOptions"),
        )
        shape = (x.shape[0], *size, x.shape[3])
        return self.node(op, [x, self.b.constant(size)], shape, table, like=x)

    def crop(self, x):
        begin = [0, *(int(n > 2) for n in x.shape[1:])]
        shape = np.subtract(x.shape, begin).tolist()
        return self.node(
            "SLICE", [x, self.b.constant(begin), self.b.constant(shape)], shape, like=x
        )

    def turn(self, x):
        return self.transpose(x, self.pick([0, 2, 1, 3], [0, 3, 2, 1]))

    def finish(self, *outputs):
        self.b.graph.outputs = tuple(dict.fromkeys(output.index for output in outputs))
        return self.b.model

    def data(self):
        if self.kind == "float32":
            return self.rng.normal(0, 1, self.input.shape).astype(np.float32)
        limits = np.iinfo(self.kind)
        return self.rng.integers(limits.min, limits.max + 1, self.input.shape).astype(self.kind)


def random_network(seed, kind, blocks=3):
    """A model and an input for it."""
    rng = np.random.default_rng(seed)
    net = Network(seed, kind, (rng.integers(1, 3), *rng.integers(5, 24, 2), rng.integers(1, 20)))
    kinds = [net.bottleneck, net.downsample, net.residual, net.swish_channels_first, net.excite]
    kinds += [net.branches, net.upsample, net.crop, net.turn]
    layers = [net.input]
    for _ in range(blocks):
        layers.append(net.pick(*kinds)(layers[-1]))
    return net.finish(layers[-1], net.pick(*layers[1:])), net.data()


def _variant(model, **changes):
    return write_model(Model([replace(model.subgraphs[0], **changes)]))


def assert_right(model, data, backend, **settings):
    """Each node is within one step of LiteRT on the same inputs, and fusing changes nothing."""
    graph, content = model.subgraphs[0], write_model(model)
    oracle.assert_runs_on(content, backend)
    computed = tuple(node.outputs[0] for node in graph.nodes)
    exposed = litelower.load(_variant(model, outputs=computed), [backend])(data)
    values = {graph.inputs[0]: data} | dict(zip(computed, exposed, strict=True))
    for node in graph.nodes:
        inputs = tuple(dict.fromkeys(index for index in node.inputs if index in values))
        alone = _variant(model, nodes=[node], inputs=inputs, outputs=node.outputs)
        ((expected,),) = oracle.run_litert(alone, [[values[index] for index in inputs]])
        try:
            oracle.assert_matches(values[node.outputs[0]], expected, steps=1)
        except AssertionError as error:
            error.add_note(f"{node} on {[graph.tensors[i].shape for i in node.inputs]}")
            raise
    fused = litelower.load(content, [backend], **settings)(data)
    for index, actual in zip(graph.outputs, fused, strict=True):
        oracle.assert_matches(actual, values[index])
