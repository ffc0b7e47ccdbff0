"""Reshapes, slices, joins, pads and other operators that only move elements."""

import math

import numpy as np

from support.generators import Sketch, generator, pick, random_quant, random_shape, random_values

BASIC = ("float32", "int8", "uint8", "int32", "int64")
NUMBERS = (*BASIC, "int16")
MOST = (*NUMBERS, "bool")


class Typed(Sketch):
    """A sketch whose data tensors share one type and quantization."""

    def __init__(self, rng, types=NUMBERS):
        super().__init__(rng)
        self.type = pick(rng, *types)
        self.quant = random_quant(rng, self.type)

    def data(self, shape, **details):
        return self.feed(shape, self.type, **self.quant, **details)

    def scalar(self):
        value = random_values(self.rng, [], self.type)
        return self.constant(value, self.type, **self.quant)

    def result(self, shape=None):
        return self.output(shape, self.type, **self.quant)

    def ints(self, values, type="int32", *, at_run_time=0.0):
        """A constant or, with the given probability, an input."""
        values = np.asarray(values, type)
        if self.rng.random() < at_run_time:
            return self.feed(values.shape, type, values=values)
        return self.constant(values)

    def axis(self, rank):
        return int(self.rng.integers(-rank, rank))


@generator("RESHAPE")
def reshape(op, rng):
    g, shape = Typed(rng, (*MOST, "complex64")), random_shape(rng)
    target = rng.permutation([*shape, 1]).tolist()
    stated = [-1, *target[1:]] if rng.random() < 0.5 else target
    if rng.random() < 0.3:
        g.node(op, [g.data(shape)], [g.result(target)], "ReshapeOptions", new_shape=stated)
    else:
        g.node(op, [g.data(shape), g.ints(stated, at_run_time=0.2)], [g.result(target)])
    return g.case()


@generator("SQUEEZE")
def squeeze(op, rng):
    g, shape = Typed(rng, MOST), [pick(rng, 1, size) for size in random_shape(rng)]
    axes = [pick(rng, i, i - len(shape)) for i, n in enumerate(shape) if n == 1 and rng.integers(2)]
    g.node(op, [g.data(shape)], [g.result()], "SqueezeOptions", squeeze_dims=axes)
    return g.case()


@generator("EXPAND_DIMS")
def expand_dims(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(6), empty=0.1)
    axis = g.ints(g.axis(len(shape) + 1), pick(rng, "int32", "int64"))
    g.node(op, [g.data(shape), axis], [g.result()])
    return g.case()


@generator("BITCAST")
def bitcast(op, rng):
    g = Sketch(rng)
    given, wanted = (pick(rng, "int16", "uint16", "int32", "uint32", "int64") for _ in range(2))
    ratio = np.dtype(wanted).itemsize // np.dtype(given).itemsize
    shape = random_shape(rng, range(4)) + [ratio] * (ratio > 1)
    g.node(op, [g.feed(shape, given)], [g.output(None, wanted)])
    return g.case()


@generator("SLICE")
def plain_slice(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(1, 6))
    begin = [rng.integers(size) for size in shape]
    size = [
        pick(rng, -1, *rng.integers(1, n - i + 1, 5)) for i, n in zip(begin, shape, strict=True)
    ]
    if rng.random() < 0.1:
        size[0] = 0
    index = pick(rng, "int32", "int64")
    inputs = [g.data(shape), g.ints(begin, index, at_run_time=0.3), g.ints(size, index)]
    g.node(op, inputs, [g.result()])
    return g.case()


@generator("STRIDED_SLICE")
def strided_slice(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(1, 6))
    masks = dict.fromkeys(["begin", "end", "ellipsis", "new_axis", "shrink_axis"], 0)
    bounds, axis, is_plain = [], 0, rng.random() < 0.4
    while axis < len(shape):
        bit, size = 1 << len(bounds), shape[axis]
        kind = "range" if is_plain else pick(rng, *["range"] * 4, *list(masks)[2:])
        if kind == "ellipsis" and not masks[kind]:
            masks[kind] |= bit
            axis = rng.integers(axis + 1, len(shape) + 1)
            bounds.append((0, 0, 1))
        elif kind == "new_axis" and not masks[kind]:
            masks[kind] |= bit
            bounds.append((0, 0, 1))
        elif kind == "shrink_axis":
            masks[kind] |= bit
            index = rng.integers(-size, size)
            bounds.append((index, index + 1, 1))
            axis += 1
        else:
            low = rng.integers(size)
            high = rng.integers(low, size) + 1
            stride = 1 if is_plain else pick(rng, 1, 2, 3, -1, -2)
            ends = (low, high) if stride > 0 else (high - 1, low - 1 - size)
            start = pick(rng, ends[0], ends[0] - size)
            bounds.append((start, pick(rng, ends[1], ends[1], 99 * stride), stride))
            masks["begin"] |= bit * (rng.random() < 0.3)
            masks["end"] |= bit * (rng.random() < 0.3)
            axis += 1
    begin, end, strides = zip(*bounds, strict=True)
    moving = pick(rng, 0, 0, 1)
    inputs = [g.data(shape), *(g.ints(each, at_run_time=moving) for each in (begin, end))]
    fields = {f"{name}_mask": int(mask) for name, mask in masks.items()}
    g.node(op, [*inputs, g.ints(strides)], [g.result()], "StridedSliceOptions", **fields)
    return g.case()


@generator("STRIDED_SLICE")
def slice_by_offset(op, rng):
    g, shape = Typed(rng), random_shape(rng, range(1, 5))
    begin = [rng.integers(size) for size in shape]
    lengths = [rng.integers(1, size - i + 1) for i, size in zip(begin, shape, strict=True)]
    strides = g.ints(rng.integers(1, 3, len(shape)))
    inputs = [g.data(shape), g.ints(begin, at_run_time=0.5), g.ints(lengths), strides]
    g.node(op, inputs, [g.result()], "StridedSliceOptions", offset=True)
    return g.case()


@generator("DYNAMIC_UPDATE_SLICE")
def update_slice(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(1, 6))
    update = [rng.integers(1, size + 1) for size in shape]
    start = g.ints(rng.integers(-2, 8, len(shape)), pick(rng, "int32", "int64"), at_run_time=0.7)
    g.node(op, [g.data(shape), g.data(update), start], [g.result(shape)])
    return g.case()


@generator("CONCATENATION")
def concatenation(op, rng):
    g, shape = Typed(rng, (*MOST, "uint8")), random_shape(rng, range(1, 7))
    axis, parts = g.axis(len(shape)), []
    for _ in range(rng.integers(1, 7)):
        shape[axis] = rng.integers(0 if parts else 1, 9)
        rescaled = g.type == "uint8" and rng.random() < 0.4
        parts.append(g.feed(shape, g.type, **(random_quant(rng, g.type) if rescaled else g.quant)))
    g.node(op, parts, [g.result()], "ConcatenationOptions", axis=axis)
    return g.case()


@generator("PACK")
def pack(op, rng):
    g, shape, count = Typed(rng), random_shape(rng, range(6), empty=0.1), int(rng.integers(1, 5))
    parts, axis = [g.data(shape) for _ in range(count)], g.axis(len(shape) + 1)
    g.node(op, parts, [g.result()], "PackOptions", values_count=count, axis=axis)
    return g.case()


@generator("SPLIT", "SPLIT_V", "UNPACK")
def split(op, rng):
    g = Typed(rng, ("float32", "int8", "uint8", "int16", "int32"))
    shape, count = random_shape(rng, range(1, 6)), int(rng.integers(1, 5))
    axis, sizes = g.axis(len(shape)), rng.integers(1, 5, count)
    shape[axis] = {"SPLIT": sizes[0] * count, "SPLIT_V": sizes.sum(), "UNPACK": count}[op]
    data, outputs = g.data(shape), [g.result() for _ in range(count)]
    if op == "SPLIT":
        g.node(op, [g.ints(axis), data], outputs, "SplitOptions", num_splits=count)
    elif op == "SPLIT_V":
        sizes[-1] = pick(rng, -1, sizes[-1])
        inputs = [data, g.ints(sizes, pick(rng, "int32", "int64")), g.ints(axis)]
        g.node(op, inputs, outputs, "SplitVOptions", num_splits=count)
    else:
        g.node(op, [data], outputs, "UnpackOptions", num=count, axis=axis)
    return g.case()


@generator("PAD", "PADV2")
def pad(op, rng):
    g, shape = Typed(rng), random_shape(rng, range(1, 6))
    widths = g.ints(rng.integers(0, 3, (len(shape), 2)), pick(rng, "int32", "int64"))
    g.node(op, [g.data(shape), widths, *[g.scalar()] * (op == "PADV2")], [g.result()])
    return g.case()


@generator("MIRROR_PAD")
def mirror_pad(op, rng):
    g, shape, mode = Typed(rng), random_shape(rng, range(1, 5)), pick(rng, "REFLECT", "SYMMETRIC")
    widths = [rng.integers(0, size + (mode == "SYMMETRIC"), 2) for size in shape]
    g.node(op, [g.data(shape), g.ints(widths)], [g.result()], "MirrorPadOptions", mode=mode)
    return g.case()


@generator("DILATE")
def dilate(op, rng):
    g, shape = Typed(rng), random_shape(rng, range(1, 6))
    g.node(op, [g.data(shape), g.ints(rng.integers(1, 4, len(shape))), g.scalar()], [g.result()])
    return g.case(oracle="builtin")


@generator("TRANSPOSE")
def transpose(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(1, 7), empty=0.1)
    perm = rng.permutation(len(shape)) - len(shape) * (rng.random() < 0.2)
    g.node(op, [g.data(shape), g.ints(perm, at_run_time=0.1)], [g.result()])
    return g.case()


@generator("TILE")
def tile(op, rng):
    g, shape = Typed(rng, (*BASIC, "bool")), random_shape(rng, range(1, 6))
    multiples = g.ints(rng.integers(1, 4, len(shape)), pick(rng, "int32", "int64"))
    g.node(op, [g.data(shape), multiples], [g.result()])
    return g.case()


@generator("BROADCAST_TO")
def broadcast_to(op, rng):
    g, target = Typed(rng, MOST), random_shape(rng, range(1, 7))
    shape = [pick(rng, 1, size) for size in target[rng.integers(len(target) + 1) :]]
    g.node(op, [g.data(shape), g.ints(target, pick(rng, "int32", "int64"))], [g.result(target)])
    return g.case()


@generator("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def space_and_depth(op, rng):
    g, block = Typed(rng, BASIC), int(rng.integers(1, 4))
    factors = (1, block, block, 1) if op == "SPACE_TO_DEPTH" else (1, 1, 1, block**2)
    table = op.title().replace("_", "") + "Options"
    g.node(
        op,
        [g.data(np.multiply(random_shape(rng, 4), factors))],
        [g.result()],
        table,
        block_size=block,
    )
    return g.case()


@generator("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def space_and_batch(op, rng):
    g, shape = Typed(rng), np.array(random_shape(rng, (3, 4)))
    blocks = rng.integers(1, 4, len(shape) - 2)
    widths = rng.integers(0, 3, (len(blocks), 2))
    if op == "SPACE_TO_BATCH_ND":
        widths[:, 1] += -(shape[1:-1] + widths.sum(axis=1)) % blocks
    else:
        shape[0] *= math.prod(blocks)
        shape[1:-1] += 4
    g.node(op, [g.data(shape), g.ints(blocks), g.ints(widths)], [g.result()])
    return g.case()


@generator("REVERSE_V2")
def reverse(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(1, 7))
    first = rng.integers(len(shape))
    axes = np.arange(first, rng.integers(first, len(shape)) + 1)  # LiteRT needs them adjacent
    g.node(op, [g.data(shape), g.ints(axes, at_run_time=0.3)], [g.result(shape)])
    return g.case()


@generator("REVERSE_SEQUENCE")
def reverse_sequence(op, rng):
    g = Typed(rng, ("float32", "uint8", "int16", "int32", "int64"))
    shape = random_shape(rng, range(2, 6))
    batch, sequence = rng.permutation(len(shape))[:2].tolist()
    lengths = rng.integers(0, shape[sequence] + 1, shape[batch])
    inputs = [g.data(shape), g.ints(lengths, pick(rng, "int32", "int64"), at_run_time=0.5)]
    g.node(
        op, inputs, [g.result(shape)], "ReverseSequenceOptions", batch_dim=batch, seq_dim=sequence
    )
    return g.case()


@generator("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(op, rng):
    g, shape = Typed(rng, ("float32", "int8", "uint8", "int16")), random_shape(rng, 4)
    size = pick(rng, rng.integers(1, 20, 2), np.multiply(shape[1:3], 2))
    corners, centres = pick(rng, (False, False), (True, False), (False, True))
    table = op.title().replace("_", "") + "Options"
    inputs = [g.data(shape), g.ints(size)]
    result = g.result([shape[0], *size.tolist(), shape[3]])  # or stock XNNPACK would not take it
    g.node(op, inputs, [result], table, align_corners=corners, half_pixel_centers=centres)
    return g.case()
