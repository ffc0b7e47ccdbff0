"""Gathers, scatters, searches, and operators that make tensors from shapes."""

import math

import numpy as np

from support.generators import Sketch, generator, pick, random_shape, random_values
from support.generators.layout import BASIC, MOST, NUMBERS, Typed


def index_type(rng):
    return pick(rng, "int32", "int64")


def coordinates(rng, outer, shape):
    return rng.integers(0, shape, (*outer, len(shape)))


@generator("SHAPE", "RANK", "ZEROS_LIKE")
def from_a_shape(op, rng):
    g = Typed(rng, ("float32", "int32", "int64"))
    data, kind = g.data(random_shape(rng, empty=0.2)), index_type(rng)
    if op == "SHAPE":
        g.node(op, [data], [g.output(None, kind)], "ShapeOptions", out_type=kind)
    else:
        g.node(op, [data], [g.output([], "int32") if op == "RANK" else g.result()])
    return g.case()


@generator("BROADCAST_ARGS")
def broadcast_args(op, rng):
    g, full = Typed(rng, ("int32", "int64")), random_shape(rng, range(1, 7))
    shapes = ([pick(rng, 1, n) for n in full[rng.integers(len(full)) :]] for _ in range(2))
    g.node(op, [g.ints(shape, g.type, at_run_time=0.7) for shape in shapes], [g.result()])
    return g.case()


@generator("FILL")
def fill(op, rng):
    g = Typed(rng, ("float32", "int8", "int16", "int32", "int64", "bool"))
    shape = g.ints(random_shape(rng, range(1, 7), empty=0.1), index_type(rng), at_run_time=0.2)
    g.node(op, [shape, g.data([])], [g.result()])
    return g.case()


@generator("RANGE")
def number_range(op, rng):
    g = Typed(rng, ("float32", "int32", "int64"))
    start, delta = rng.uniform(-50, 50), rng.uniform(1, 7) * pick(rng, 1, -1)
    bounds = (start, start + delta * rng.uniform(1, 40), delta)
    g.node(op, [g.ints(each, g.type, at_run_time=0.3) for each in bounds], [g.result()])
    return g.case()


@generator("ONE_HOT")
def one_hot(op, rng):
    g, shape, depth = Typed(rng, (*BASIC, "bool")), random_shape(rng, range(5)), rng.integers(1, 9)
    indices = g.ints(rng.integers(-1, depth + 1, shape), index_type(rng), at_run_time=1)
    inputs, axis = (
        [indices, g.ints(depth), g.scalar(), g.scalar()],
        rng.integers(-1, len(shape) + 1),
    )
    g.node(op, inputs, [g.result()], "OneHotOptions", axis=int(axis))
    return g.case()


@generator("MATRIX_DIAG", "MATRIX_SET_DIAG")
def diagonals(op, rng):
    g, shape = Typed(rng), random_shape(rng, range(2, 6))
    matrices = [g.data(shape)] if op == "MATRIX_SET_DIAG" else []
    g.node(op, [*matrices, g.data([*shape[:-2], min(shape[-2:])])], [g.result()])
    return g.case()


@generator("GATHER")
def gather(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(1, 6))
    axis = g.axis(len(shape))
    batch = int(pick(rng, 0, rng.integers(axis % len(shape) + 1)))
    picks = rng.integers(0, shape[axis], [*shape[:batch], *rng.integers(1, 4, rng.integers(3))])
    indices = g.ints(picks, pick(rng, "int16", "int32", "int64"), at_run_time=0.6)
    g.node(op, [g.data(shape), indices], [g.result()], "GatherOptions", axis=axis, batch_dims=batch)
    return g.case()


@generator("GATHER_ND")
def gather_nd(op, rng):
    g, shape = Typed(rng, MOST), random_shape(rng, range(1, 6))
    outer = rng.integers(1, 4, rng.integers(3))
    picks = coordinates(rng, outer, shape[: rng.integers(len(shape)) + 1])
    indices = g.ints(picks, pick(rng, "int16", "int32", "int64"), at_run_time=0.6)
    g.node(op, [g.data(shape), indices], [g.result()])
    return g.case()


@generator("EMBEDDING_LOOKUP")
def embedding_lookup(op, rng):
    g, shape = Typed(rng, ("float32", "int8", "int32")), random_shape(rng, (2, 3))
    indices = g.ints(rng.integers(0, shape[0], 7), at_run_time=1)
    stored = pick(rng, None, "int8", "uint8", "int4", "int2")
    if stored is None:
        g.node(op, [indices, g.weights(shape, g.type, **g.quant)], [g.result()])
    else:
        shape[-1] *= 4  # LiteRT needs each packed row to start on a byte
        table = g.weights(shape, stored, scale=rng.uniform(0.01, 1, pick(rng, 1, shape[0])))
        g.node(op, [indices, table], [g.output(None)])
    return g.case()


@generator("EMBEDDING_LOOKUP")
def blockwise_embedding_lookup(op, rng):
    g, rows, blocks = Typed(rng), rng.integers(1, 9), rng.integers(1, 4)
    table = g.weights([rows, 32 * blocks], "int4")
    g.quantize_in_blocks(table, rng.uniform(0.01, 1, (rows, blocks)).astype(np.float16))
    g.node(op, [g.ints(rng.integers(0, rows, 5), at_run_time=1), table], [g.output(None)])
    return g.case()


@generator("SCATTER_ND")
def scatter_nd(op, rng):
    g, shape = Typed(rng, (*BASIC, "bool")), random_shape(rng, range(1, 5))
    outer, depth = rng.integers(1, 5, rng.integers(1, 3)), rng.integers(len(shape)) + 1
    indices = g.ints(coordinates(rng, outer, shape[:depth]), at_run_time=0.6)
    g.node(op, [indices, g.data([*outer, *shape[depth:]]), g.ints(shape)], [g.result(shape)])
    return g.case()


@generator("SPARSE_TO_DENSE")
def sparse_to_dense(op, rng):
    g, shape, kind = Typed(rng, BASIC), random_shape(rng, range(1, 5)), index_type(rng)
    flat = np.unique(rng.integers(0, math.prod(shape), 6))
    picks = np.stack(np.unravel_index(flat, shape), -1) if len(shape) > 1 else flat
    values = g.data(pick(rng, [], [flat.size]))
    inputs = [g.ints(picks, kind, at_run_time=0.6), g.ints(shape, kind), values, g.scalar()]
    g.node(op, inputs, [g.result(shape)], "SparseToDenseOptions")
    return g.case()


def with_ties(g, shape):
    return g.data(shape, values=g.rng.choice(random_values(g.rng, [9], g.type), shape))


@generator("ARG_MAX", "ARG_MIN")
def arg_extreme(op, rng):
    g, kind = Typed(rng, ("float32", "int8", "uint8", "int32", "bool")), index_type(rng)
    shape = random_shape(rng, range(1, 7))
    inputs = [with_ties(g, shape), g.ints(g.axis(len(shape)), index_type(rng))]
    table = op.title().replace("_", "") + "Options"
    g.node(op, inputs, [g.output(None, kind)], table, output_type=kind)
    return g.case()


@generator("TOPK_V2")
def top_k(op, rng):
    g, shape = Typed(rng), random_shape(rng, range(1, 5))
    k = g.ints(rng.integers(shape[-1]) + 1, pick(rng, "int16", "int32"), at_run_time=0.2)
    g.node(op, [with_ties(g, shape), k], [g.result(), g.output(None, pick(rng, "int16", "int32"))])
    return g.case()


@generator("WHERE")
def where(op, rng):
    g, shape = Typed(rng, (*BASIC, "bool")), random_shape(rng, range(1, 6))
    g.node(op, [g.data(shape, values=rng.integers(0, 3, shape))], [g.output(None, "int64")])
    return g.case()


@generator("UNIQUE")
def unique(op, rng):
    g, kind = Typed(rng, NUMBERS), index_type(rng)
    outputs = [g.result(), g.output(None, kind)]
    g.node(op, [with_ties(g, random_shape(rng, 1))], outputs, "UniqueOptions", idx_out_type=kind)
    return g.case()


@generator("BUCKETIZE")
def bucketize(op, rng):
    g, shape = Typed(rng, ("float32", "float64", "int32", "int64")), random_shape(rng)
    data = g.data(shape, values=rng.integers(-12, 12, shape) / 2)
    edges = np.sort(rng.integers(-10, 10, rng.integers(1, 8))) / 2
    g.node(op, [data], [g.output(shape, "int32")], "BucketizeOptions", boundaries=edges)
    return g.case()


@generator("RFFT2D")
def rfft2d(op, rng):
    g = Sketch(rng)
    lengths = g.constant([pick(rng, 1, 2, 4, 8), pick(rng, 2, 4, 8, 32)])
    g.node(op, [g.feed(random_shape(rng, (2, 3, 4))), lengths], [g.output(None, "complex64")])
    return g.case()


@generator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(op, rng):
    g, count, is_soft = Sketch(rng), rng.integers(1, 60), op.endswith("5")
    scores = pick(rng, rng.random(count), rng.integers(0, 8, count) / 8)
    inputs = [g.feed([count, 4]), g.feed([count], values=scores)]
    settings = [int(rng.integers(1, 30)), rng.uniform(0.1, 0.9), rng.uniform(0, 0.6)]
    inputs += map(g.constant, settings + [pick(rng, 0.0, 0.5)] * is_soft)
    kinds = ["int32", *["float32"] * is_soft, "int32"]
    g.node(op, inputs, [g.output(None, kind) for kind in kinds])
    return g.case()


@generator("TFLite_Detection_PostProcess")
def detection_post_process(op, rng):
    g, kind, classes = Sketch(rng), pick(rng, "float32", "uint8"), int(rng.integers(1, 6))
    count, columns = 40, classes + rng.integers(2)

    def quant(scale, zero_point=0):
        return {"scale": scale, "zero_point": zero_point} if kind == "uint8" else {}

    unit = 1 if kind == "uint8" else 1 / 256
    scores = rng.permutation(256)[: count * columns] // (tie := pick(rng, 1, 64)) * tie * unit
    inputs = [
        g.feed([1, count, pick(rng, 4, 6)], kind, **quant(0.05, 128)),
        g.feed([1, count, columns], kind, values=scores, **quant(1 / 256)),
        g.constant(rng.integers(30, 200, (count, 4)) * unit, kind, **quant(1 / 256)),
    ]
    is_regular = bool(rng.integers(2))
    # LiteRT leaves unused places unwritten, so the settings fill them all.
    options = {
        "num_classes": classes,
        "max_detections": int(rng.integers(1, 30 if is_regular else 5)),
        "max_classes_per_detection": 1 if is_regular else int(rng.integers(classes)) + 1,
        "detections_per_class": int(rng.integers(1, 9)),
        "use_regular_nms": is_regular,
        "nms_score_threshold": rng.uniform(0, 0.9 if is_regular else 0.2),
        "nms_iou_threshold": rng.uniform(0.3, 0.7),
        "y_scale": 10.0,
        "x_scale": 10.0,
        "h_scale": 5.0,
        "w_scale": 5.0,
    }
    g.custom(op, inputs, [g.output(None) for _ in range(4)], options)
    return g.case(oracle="builtin")
