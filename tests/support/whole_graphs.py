"""Seeded whole graphs: layers and views inside loops, branches and variables, with their inputs."""

import math
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from litelower_models.graph import Model
from support.generators.control_flow import apply, counted_loop, handle, initialise
from support.leeway import CORRECTLY_ROUNDED, MOVERS
from support.tangles import Tangle

ARITHMETICS = ("float32", "int8", "uint8", "int16", "dynamic-range", "blockwise")
_STRIP_BYTES = 2**19  # tensors of this size are cut into strips on most processors
_LONGEST_FLOAT_SUM = 256  # the reference's own sums drift beyond the tolerance on longer ones
_MOST_PRODUCTS = 8_000_000  # in one node, for the reference kernels' sake
_BLOCK = 32


class WholeGraph(NamedTuple):
    arithmetic: str
    model: Model
    calls: list  # the inputs of successive calls
    styles: list  # what each call's data is like
    is_large: bool


class Weaver(Tangle):
    """A Tangle that also has subgraphs and state. `b` and `count` are the current subgraph's."""

    def __init__(self, seed, arithmetic, shape):
        is_stored = arithmetic in ARITHMETICS[:4]
        super().__init__(seed, arithmetic if is_stored else "float32", shape)
        self.arithmetic, self.nesting, self.variables = arithmetic, 0, {}
        self.count = self.b.input([], "int32")  # it steers loops and branches
        self.most_elements = max(2 * math.prod(shape), 20_000)
        # The tensors that every runtime gives to the bit, so that a step function may read them.
        self.exact = {(0, self.input.index)}

    def node(self, op, inputs, shape, *options, **fields):
        out = super().node(op, inputs, [int(n) for n in shape], *options, **fields)
        sources = {(self.b.index, each.index) for each in inputs if isinstance(each, tuple)}
        if op in MOVERS | CORRECTLY_ROUNDED and sources <= self.exact:
            self.exact.add((self.b.index, out.index))
        return out

    def weights(self, x, shape, axis):
        if self.arithmetic == self.kind:
            return super().weights(x, shape, axis)
        count, depth = shape[axis], math.prod(shape) // shape[axis]
        bias = self.b.constant(self.rng.normal(0, 0.3, count), "float32")
        if self.arithmetic == "blockwise" and len(shape) == 2 and depth % _BLOCK == 0:
            weights = self.b.constant(self.rng.integers(-8, 8, shape), "int4")
            scales = self.rng.uniform(0.1, 0.3, (count, depth // _BLOCK)) / math.sqrt(depth)
            self.b.quantize_in_blocks(weights, scales)
            return weights, bias
        scales = self.rng.uniform(0.7, 1.3, count) / 73 / math.sqrt(depth)
        steps = self.rng.integers(-127, 128, shape)
        return self.b.constant(steps, "int8", scale=scales, axis=axis), bias

    def constant(self, x, shape):
        if self.kind == "float32":
            return self.b.constant(self.rng.normal(0, 1, shape), "float32")
        limits = np.iinfo(self.kind)
        values = self.rng.integers(limits.min, limits.max + 1, shape)
        return self.b.constant(values, self.kind, scale=x.scale, zero_point=x.zero_point)

    def slice(self, x, begin, shape):
        bounds = [self.b.constant([int(n) for n in each]) for each in (begin, shape)]
        return self.node("SLICE", [x, *bounds], shape, like=x)

    def concatenate(self, parts, axis):
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        options = "ConcatenationOptions"
        return self.node("CONCATENATION", parts, shape, options, like=parts[0], axis=axis)

    def fit(self, x, like):
        """`x`, cut or padded to the shape of `like`, and with its scale."""
        if x.shape != like.shape:
            have, want = math.prod(x.shape), math.prod(like.shape)
            x = self.reshape(x, [have])
            if have > want:
                x = self.slice(x, [self.rng.integers(have - want + 1)], [want])
            elif have < want:
                x = self.concatenate([x] * min(want // have, 3), 0) if want >= 2 * have else x
                x = self.pad(x, [[0, want - x.shape[0]]]) if want > x.shape[0] else x
            x = self.reshape(x, like.shape)
        if self.kind != "float32" and x[2:] != like[2:]:
            x = self.node("QUANTIZE", [x], x.shape, like=like)
        return x

    def image(self, x):
        return x if len(x.shape) == 4 else self.reshape(x, (1,) * (4 - len(x.shape)) + x.shape)

    # Views and copies

    def flip(self, x):
        return self.node("REVERSE_V2", [x, self.b.constant([self.axis(x)])], x.shape, like=x)

    def shift(self, x):
        widths = [[0, 0] for _ in x.shape]
        widths[self.axis(x)] = self.pick([1, 0], [0, 1], [2, 0], [0, 3])
        return self.slice(self.pad(x, widths), [after for _, after in widths], x.shape)

    def rotate(self, x):
        axis = int(np.argmax(x.shape))
        if (length := x.shape[axis]) == 1:
            return self.flip(x)
        cut = int(self.rng.integers(1, length))
        sizes = [cut, length - cut]
        parts = [self.tensor((*x.shape[:axis], n, *x.shape[axis + 1 :]), x) for n in sizes]
        inputs = [x.index, self.b.constant(sizes), self.b.constant(axis)]
        self.b.node("SPLIT_V", inputs, [p.index for p in parts], "SplitVOptions", num_splits=2)
        return self.concatenate(parts[::-1], axis)

    def dilate(self, x):
        gaps = [1] * len(x.shape)
        gaps[self.axis(x)] = self.pick(2, 2, 3)
        shape = [(n - 1) * gap + 1 for n, gap in zip(x.shape, gaps, strict=True)]
        inputs = [x, self.b.constant(gaps), self.constant(x, [])]
        return self.node("DILATE", inputs, shape, like=x)

    def mirror(self, x):
        widths = [[self.pick(0, min(n - 1, 1)), self.pick(0, min(n - 1, 2))] for n in x.shape]
        shape, mode = np.add(x.shape, np.sum(widths, axis=1)), self.pick("REFLECT", "SYMMETRIC")
        inputs = [x, self.b.constant(widths)]
        return self.node("MIRROR_PAD", inputs, shape, "MirrorPadOptions", like=x, mode=mode)

    def repeat(self, x):
        times = [1] * len(x.shape)
        times[self.axis(x)] = 2
        return self.node("TILE", [x, self.b.constant(times)], np.multiply(x.shape, times), like=x)

    def patch(self, x):
        part = self.fit(self.stride(self.gate(x)), self.stride(x))
        start = [
            int(self.rng.integers(n - m + 1)) for n, m in zip(x.shape, part.shape, strict=True)
        ]
        start = self.b.constant(start)
        if self.pick(False, True):  # as a cache is written. A start that is too large is clamped.
            start = apply(self.b, "MUL", [start, self.count], [len(x.shape)], "int32", "MulOptions")
        return self.node("DYNAMIC_UPDATE_SLICE", [x, part, start], x.shape, like=x)

    def spread_row(self, x):
        """The row that `count` chooses, in place of every row."""
        axis = int(np.argmax(x.shape))
        if x.shape[axis] < 4:
            return self.flip(x)
        index = apply(self.b, "RESHAPE", [self.count, self.b.constant([1])], [1], "int32")
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        row = self.node("GATHER", [x, index], shape, "GatherOptions", like=x, axis=axis)
        return self.node("BROADCAST_TO", [row, self.b.constant(list(x.shape))], x.shape, like=x)

    def frame(self, x):
        widths = [[self.pick(0, 1), self.pick(0, 0, 2)] for _ in x.shape]
        inputs = [x, self.b.constant(widths), self.constant(x, [])]
        return self.node("PADV2", inputs, np.add(x.shape, np.sum(widths, axis=1)), like=x)

    def interleave(self, x):
        axis, parts = self.axis(x), [x, self.fit(self.pick(self.flip, self.gate)(x), x)]
        shape = [*x.shape[: axis + 1], 2, *x.shape[axis + 1 :]]
        fields = {"values_count": 2, "axis": axis + 1}
        packed = self.node("PACK", parts, shape, "PackOptions", like=x, **fields)
        shape[axis : axis + 2] = [2 * x.shape[axis]]
        return self.reshape(packed, shape)

    def unfold(self, x):
        x = self.image(x)
        batch, height, width, depth = x.shape
        if self.kind == "int16":  # LiteRT has no such kernels
            return self.shuffle(x)
        if depth % 4 == 0:
            op, shape = "DEPTH_TO_SPACE", (batch, 2 * height, 2 * width, depth // 4)
        else:
            x = self.pad(x, [[0, 0], [0, height % 2], [width % 2, 0], [0, 0]])
            op, shape = "SPACE_TO_DEPTH", (batch, x.shape[1] // 2, x.shape[2] // 2, 4 * depth)
        return self.node(
            op, [x], shape, f"{op.title().replace('_', '')}Options", like=x, block_size=2
        )

    def enlarge(self, x):
        x = self.image(x)
        size = [x.shape[1] * self.pick(1, 2), x.shape[2] + self.pick(0, 3)]
        shape, inputs = (x.shape[0], *size, x.shape[3]), [x, self.b.constant(size)]
        table = "ResizeNearestNeighborOptions"
        return self.node("RESIZE_NEAREST_NEIGHBOR", inputs, shape, table, like=x)

    # Arithmetic

    def pool(self, x):
        x, size = self.image(x), self.pick(2, 3, 3)
        window = {"filter_width": size, "filter_height": size, "stride_w": 1, "stride_h": 1}
        op = self.pick("AVERAGE_POOL_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D")
        return self.node(op, [x], x.shape, "Pool2DOptions", like=x, **window)

    def stencil(self, x):
        x = self.image(x)
        if self.pick(False, True):
            return self.pool(self.pool(x))
        blurred = self.conv(x, size=3, dilation=self.pick(1, 1, 2), depthwise=True)
        return self.binary("ADD", self.pool(blurred), x)

    def convolve(self, x):
        x, channels, size = self.image(x), self.channels(), self.pick(1, 3, 3)
        if math.prod(x.shape) * channels * size**2 > _MOST_PRODUCTS:
            return self.stencil(x)
        stride, dilation = self.pick((1, 1), (1, 1), (2, 1), (1, 2))
        return self.conv(x, channels, size, stride, dilation)

    def widen(self, x):
        """A convolution that is wide enough for Winograd's method, where the image is."""
        x = self.image(x)
        if math.prod(x.shape) * 32 * 9 > _MOST_PRODUCTS:
            return self.stencil(x)
        return self.conv(x, self.pick(16, 24, 32), 3)

    def project(self, x):
        if self.arithmetic == "blockwise" and x.shape[-1] % _BLOCK:
            size, depth = math.prod(x.shape), self.pick(_BLOCK, 2 * _BLOCK)
            x = self.fit(x, x._replace(shape=(-(-size // depth), depth)))
        channels = min(self.channels(), 1 + _MOST_PRODUCTS // math.prod(x.shape))
        return self.dense(x, channels)

    def scatter(self, x):
        x, channels, size = self.image(x), self.pick(1, 3, 8), self.pick(2, 3)
        shape = (x.shape[0], 2 * x.shape[1], 2 * x.shape[2], channels)
        if math.prod(shape) > self.most_elements or self.arithmetic != self.kind:
            return self.pool(x)
        weights, bias = self.weights(x, (channels, size, size, x.shape[3]), 0)
        inputs = [self.b.constant(list(shape)), weights, x, bias]
        return self.node(
            "TRANSPOSE_CONV", inputs, shape, "TransposeConvOptions", stride_w=2, stride_h=2
        )

    def correlate(self, x):
        """A product of two activations, as in attention."""
        if self.kind == "uint8" or max(x.shape[-2:]) > 32 or len(x.shape) < 2:
            return self.gate(x)
        other, shape = self.pick(self.logistic, self.flip)(x), (*x.shape[:-1], x.shape[-2])
        return self.node("BATCH_MATMUL", [x, other], shape, "BatchMatMulOptions", adj_y=True)

    def activate(self, x):
        if self.kind == "float32":
            op = self.pick("ABS", "HARD_SWISH", "LEAKY_RELU", "NEG", "RELU6", "TANH")
        else:
            op = self.pick("LEAKY_RELU", "RELU", "RELU6")
        if op == "LEAKY_RELU":
            return self.node(op, [x], x.shape, "LeakyReluOptions", alpha=0.2)
        return self.node(op, [x], x.shape)

    def larger(self, x):
        other = self.pick(self.flip, self.shift)(x)
        return self.node(self.pick("MAXIMUM", "MINIMUM"), [x, other], x.shape, like=x)

    def in_floats(self, x):
        real = apply(self.b, "DEQUANTIZE", [x.index], x.shape)
        return self.node("QUANTIZE", [apply(self.b, "TANH", [real], x.shape)], x.shape)

    def offset(self, x):
        shape = [self.pick(1, n) for n in x.shape][self.axis(x) :]
        return self.binary(self.pick("ADD", "SUB", "MUL"), x, self.constant(x, shape))

    def average(self, x, is_global=False):
        axes = sorted({self.axis(x), self.axis(x)})
        axes = [1, 2] if len(x.shape) == 4 and self.pick(is_global, True) else axes
        length = math.prod(x.shape[axis] for axis in axes)
        # The reference sums int16 in 32 bits.
        if length > {"float32": _LONGEST_FLOAT_SUM, "int16": 2**16}.get(self.kind, math.inf):
            return self.reduce(x)
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        if axes == [1, 2] and len(shape) == 4 and self.pick(False, True):
            window = {"filter_height": x.shape[1], "filter_width": x.shape[2], "padding": "VALID"}
            window |= {"stride_w": 1, "stride_h": 1}
            return self.node("AVERAGE_POOL_2D", [x], shape, "Pool2DOptions", like=x, **window)
        inputs = [x, self.b.constant(axes)]
        return self.node("MEAN", inputs, shape, "ReducerOptions", keep_dims=True)

    def centre(self, x):
        return self.binary("SUB", x, self.average(x))

    def softmax(self, x):
        return super().softmax(x) if x.shape[-1] <= _LONGEST_FLOAT_SUM else self.gate(x)

    def detour(self, x):
        """Sums by way of float64, which jit lacks, so that the graph falls into partitions."""
        axis, wide = int(np.argmin(x.shape)), self.b.tensor(x.shape, "float64")
        self.b.node("CAST", [x.index], [wide])
        x = self.node("CAST", [wide], x.shape)
        return self.node("CUMSUM", [x, self.b.constant(axis)], x.shape, "CumsumOptions")

    def cancel(self, x):
        """Products that are equal in flat regions, unless one of them is left unrounded."""
        if (self.b.index, x.index) not in self.exact:
            return self.gate(x)
        crossed, squared = self.binary("MUL", x, self.flip(x)), self.binary("MUL", x, x)
        step = self.pick("SIGN", "FLOOR")
        return self.node(step, [self.binary("SUB", crossed, squared)], x.shape)

    def energy(self, x):
        """The root of a sum of squares, which no rounding within the window makes negative."""
        x = self.image(x)
        if math.prod(x.shape) * 32 * 9 > _MOST_PRODUCTS:
            return self.gate(x)
        shape = (self.pick(16, 32), 3, 3, x.shape[3])
        weights = self.rng.uniform(0, 2, shape) / math.prod(shape[1:])
        constants = [self.b.constant(each, "float32") for each in (weights, np.zeros(shape[0]))]
        inputs, shape = [self.node("SQUARE", [x], x.shape), *constants], (*x.shape[:3], shape[0])
        total = self.node("CONV_2D", inputs, shape, "Conv2DOptions", stride_w=1, stride_h=1)
        return self.node("SQRT", [total], shape)

    # Subgraphs and state

    @contextmanager
    def inside(self, builder, count):
        outer = self.b, self.count
        self.b, self.count, self.nesting = builder, count, self.nesting + 1
        yield
        (self.b, self.count), self.nesting = outer, self.nesting - 1

    def declared(self, index, like):
        """Give a tensor that control flow declared the scale of `like`."""
        if self.kind != "float32":
            tensors = self.b.graph.tensors
            tensors[index].quantization = tensors[self.tensor([], like).index].quantization
        return like._replace(index=index)

    def successor(self, x, *others):
        """What takes the place of `x` in a loop, a branch or a variable."""
        keeping = [self.stencil, self.pool] * 2 + [
            self.shift,
            self.flip,
            self.rotate,
            self.mix,
            self.gate,
        ]
        y = self.fit(self.pick(self.move, self.move, *keeping)(x), x)
        for other in others:
            y = self.fit(self.binary(self.pick("ADD", "SUB"), y, other), x)
        return y

    def loop(self, x):
        given = [x, x] if self.pick(False, False, True) else [x]

        def body(builder, counter, *indices):
            with self.inside(builder, counter):
                first, *rest = (self.declared(index, x) for index in indices)
                following = self.successor(first, *rest)
                return [each.index for each in (following, *[self.pick(first, r) for r in rest])]

        limit = self.pick(self.count, self.b.constant(self.pick(1, 2, 3)))
        carried = [(each.index, x.shape, self.kind) for each in given]
        first = len(self.b.model.subgraphs)
        results = [self.declared(i, x) for i in counted_loop(self.b, limit, carried, body)]
        (condition, turn), node = self.b.model.subgraphs[first : first + 2], self.b.graph.nodes[-1]
        for index in condition.inputs[2:]:
            condition.tensors[index].quantization = self.b.graph.tensors[x.index].quantization
        # The order in which a turn stores its results decides which kernels are neighbours.
        reorder = itemgetter(*self.rng.permutation(len(node.inputs)))
        for each in (node, turn):
            each.inputs, each.outputs = reorder(each.inputs), reorder(each.outputs)
        condition.inputs = reorder(condition.inputs)
        return self.binary("SUB", *results) if len(results) > 1 else results[0]

    def branch(self, x):
        fields = {}
        for side in ("then", "else"):
            builder = self.b.subgraph(side)
            fields[f"{side}_subgraph_index"] = builder.index
            with self.inside(builder, builder.input([], "int32")):
                given = self.declared(builder.input(x.shape, self.kind), x)
                is_idle = side == "else" and self.pick(False, False, True)
                builder.graph.outputs = ((given if is_idle else self.successor(given)).index,)
        condition = apply(self.b, "GREATER", [self.count, self.b.constant(1)], [], "bool")
        return self.node("IF", [condition, self.count, x], x.shape, "IfOptions", like=x, **fields)

    def remember(self, x):
        name = f"memory{len(self.variables)}"
        self.variables[name] = x
        variable = handle(self.b, name)
        before = self.node("READ_VARIABLE", [variable], x.shape, like=x)
        following = self.successor(before, *self.pick([x], [x], [x], []))
        self.b.node("ASSIGN_VARIABLE", [variable, following.index], [])
        after = self.node("READ_VARIABLE", [variable], x.shape, like=x)
        return self.pick(after, after, self.binary("SUB", after, before))

    def move(self, x):
        if math.prod(x.shape) > self.most_elements:
            return self.pick(self.stride, self.average)(x)
        moves = [self.reshape, self.shuffle, self.stride, self.border, self.join, self.pick_rows]
        moves += [self.shift, self.rotate, self.dilate, self.dilate, self.mirror, self.repeat]
        moves += [self.mix, self.gate, self.normalise, self.softmax, self.offset, self.centre]
        moves += [self.average, self.pool, self.stencil, self.convolve, self.widen, self.project]
        moves += [self.spread_row, self.frame, self.interleave, self.unfold, self.enlarge]
        moves += [self.scatter, self.correlate, self.activate, self.activate, self.larger]
        if self.kind != "uint8":  # LiteRT has no such kernel
            moves += [self.patch]
        moves += [self.detour if self.kind == "float32" else self.in_floats]
        if self.arithmetic == "float32":
            moves += [self.cancel, self.energy]
        if self.nesting < 2:
            moves += [self.loop, self.branch, self.remember] * (3 - 2 * self.nesting)
        return self.pick(*moves)(x)

    def finish(self, *outputs):
        if self.variables:
            setup = initialise(self.b)
            self.b.graph.nodes.insert(0, self.b.graph.nodes.pop())
            with self.inside(setup, None):
                for name, x in self.variables.items():
                    content = self.constant(x, x.shape)
                    setup.node("ASSIGN_VARIABLE", [handle(setup, name), content], [])
        return super().finish(*outputs)

    def styled(self, style):
        """Data that is "level", or "noise", perhaps with "flat" regions, "outliers" or NaN."""
        data = self.data()
        if style == "level":
            data[...] = data[(0,) * (data.ndim - 1)]
        elif style == "flat":
            for level in (
                data.flat[0],
                self.pick(data.max(), self.input.zero_point * self.pick(0, 1)),
            ):
                axis = self.axis(self.input)
                cut = self.rng.integers(data.shape[axis] + 1)
                np.moveaxis(data, axis, 0)[self.pick(np.s_[:cut], np.s_[cut:], np.s_[:])] = level
        elif style == "outliers":
            size = self.pick(1e3, 1e6, 1e9) if self.arithmetic == "float32" else 30
            data.flat[self.rng.integers(data.size, size=2)] = self.rng.normal(0, size, 2)
        elif style == "non-finite":
            values = self.pick([np.nan], [np.inf], [-np.inf], [np.nan, np.inf, -np.inf])
            data.flat[self.rng.integers(data.size, size=len(values))] = values
        return data


def random_graph(seed):
    rng = np.random.default_rng([seed, 1])
    arithmetic = (*ARITHMETICS, "float32", "float32")[seed % 8]
    size = rng.choice(["small", "wide", "large"], p=[0.6, 0.2, 0.2])
    if rng.random() < {"int8": 0.05, "uint8": 0.05, "int16": 0.2}.get(arithmetic, 0):
        size = "long"
    net = Weaver(seed, arithmetic, _shape(rng, size, arithmetic))
    # What only a first node can show: it alone has the input's full size and its exact values.
    openings = [net.move]
    if size == "long":
        openings = [partial(net.average, is_global=True)]
    elif size == "large":
        openings += [net.loop, net.loop, net.remember]
    elif arithmetic == "float32":
        openings += [net.widen, net.energy] if size == "wide" else [net.move, net.move, net.cancel]
    tensors = [net.input, net.pick(*openings)(net.input)]
    if arithmetic != net.kind:
        layers = [net.project] if arithmetic == "blockwise" else [net.project, net.convolve]
        tensors.append(net.pick(*layers)(tensors[-1]))
    budget = rng.integers(3, 7 if size == "large" else 14)
    while sum(len(graph.nodes) for graph in net.b.model.subgraphs) < budget:
        tensors.append(
            net.move(net.pick(tensors[-1], tensors[-1], net.pick(*tensors[size == "long" :])))
        )
    read = {index for node in net.b.graph.nodes for index in node.inputs}
    ends = [tensor for tensor in tensors[1:] if tensor.index not in read]
    model = net.finish(*ends, net.pick(*tensors[1:]))
    # What is not finite comes last, as it stays in variables. Quantizing it has no meaning.
    styles = ["noise", "flat", "outliers" if net.kind == "float32" else "level"]
    styles += ["non-finite"] * (arithmetic == "float32")
    counts = [2, *rng.integers(4, size=len(styles) - 1)]
    calls = [[net.styled(s), np.array(n, np.int32)] for s, n in zip(styles, counts, strict=True)]
    return WholeGraph(arithmetic, model, calls, styles, size == "large")


def _shape(rng, size, arithmetic):
    if size == "small":
        return rng.choice([1, 2, 3, 4, 6, 7, 8, 12, 16], rng.integers(2, 5)).tolist()
    if size == "wide":
        return [1, *rng.integers(12, 29, 2).tolist(), int(rng.choice([16, 24, 32]))]
    if size == "long":  # its sums are beyond what float32 holds exactly
        side = 250 if arithmetic == "int16" else 1000
        return [1, *rng.integers(side * 3 // 4, side, 2).tolist(), int(rng.integers(1, 4))]
    item_bytes = {"int8": 1, "uint8": 1, "int16": 2}.get(arithmetic, 4)
    width, depth = int(rng.integers(90, 200)), int(rng.choice([1, 3, 8, 8, 16]))
    return [1, int(_STRIP_BYTES * rng.uniform(1, 1.3) / (item_bytes * width * depth)), width, depth]
